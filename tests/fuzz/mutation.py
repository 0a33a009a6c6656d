"""Changes to an input that keep most of its structure, so that it gets past the parser."""

import ast
import json
import re
from collections import defaultdict

MAX_SIZE = 2**16

_HOLE = "\0hole\0"
_JSON = re.compile(rb"[\[{].*[\]}]", re.DOTALL)
_SETTING = re.compile(rb"(?<=[:=] ).+")  # as in YAML and TOML
_ODD_VALUES = [
    "null", "true", "false", "0", "1", "2", "-1", "0.5", "-0.0", "1e308", "1e999", "NaN",
    "-Infinity", str(2**31), str(2**63), str(-(2**63) - 1), str(2**64), "9" * 400, "9" * 5000,
    '""', '" "', '"0"', '"-1"', '"nan"', '"1e999"', '"\\u0000"', '"\\n"', '"\\ud83d"', '"\\udc00x"',
    '"\\ud83d\\ude00"', '"\\u0661\\u00b2"', '"{"', '"{}"', '"[]"', '"{\\"a\\":\\"\\\\ud800\\"}"',
    '"{\\"a\\":1e999}"', f'"{"x" * 3000}"', "[]", "{}", "[null]", "[[]]", "[{}]", '[""]', "[1]",
    '{"":null}', '{"type":[]}', '{"\\ud800":1}', "inf", "nan", "2030-01-01", "0x" + "f" * 4000,
    '"\\UFFFFFFFF"',
]  # fmt: skip
_ODD_BYTES = [
    b"\0", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"\r", b"\n", b"\t", b" ",
    *(bytes([char]) for char in b"\"\\'{}[],:#&*!=-."),
]  # fmt: skip
# Around Retinue's limit on nesting, and then around Python's.
_DEPTHS = [1, 2, *range(92, 104), 200, 330, 490, 950, 990, 5000]


class Mutator:
    """Learns keys and values from a target's seeds, and words from its source."""

    def __init__(self, target):
        self._separator = target.separator
        self._seeds = [seed.split(target.separator) for seed in target.seeds]
        self._known = {word for path in target.files() for word in _words_in(path)}
        self._words = sorted(self._known)
        values = defaultdict(set)
        for unit in (unit for seed in self._seeds for unit in seed):
            for holder, key in _places(_parsed(unit) or []):
                if len(text := json.dumps(holder[key])) < 2000:
                    values[key if isinstance(key, str) else ""].add(text)
        self._values = {key: sorted(texts) for key, texts in sorted(values.items())}
        self._keys = list(self._values)

    def __call__(self, data, random):
        units = data.split(self._separator)
        for _ in range(random.choice((1, 1, 1, 2, 3, 6))):
            at, roll = random.randrange(len(units)), random.random()
            if roll < 0.25:
                units = self._reordered(units, at, random) or units
            elif roll < 0.33 or not (root := _parsed(units[at])):
                units[at] = self._scratched(units[at], random)
            else:
                units[at] = self._with_json(units[at], root, random)
        return self._separator.join(units)[:MAX_SIZE]

    def _reordered(self, units, at, random):
        before, unit, after = units[:at], units[at], units[at + 1 :]
        other = random.choice(self._seeds)
        start, to = random.randrange(len(other)), random.randrange(len(units))
        rest = before + after
        return random.choice([
            rest,
            [*before, unit],
            [*units[:to], unit, *units[to:]],
            [*rest[:to], unit, *rest[to:]],
            [*before, other[start], unit, *after],
            [*before, *other[start:]],
        ])  # fmt: skip

    def _scratched(self, unit, random):
        start = random.randint(0, len(unit))
        end = start + random.choice((0, 0, 1, 4, len(unit)))
        pool = random.choice((_ODD_BYTES, _ODD_VALUES, self._words, [b"", random.randbytes(1)]))
        piece = random.choice(pool)
        return unit[:start] + (piece if isinstance(piece, bytes) else piece.encode()) + unit[end:]

    def _with_json(self, unit, root, random):
        # Much of a recording is never read, so prefer what the source names.
        places = random.choices(_places(root), k=3)
        holder, key = next((place for place in places if place[1] in self._known), places[0])
        roll = random.random()
        if roll < 0.3 and isinstance(holder, dict):
            key = random.choice(random.choice((self._keys, self._words)))
            holder.setdefault(key)
        elif roll < 0.3:
            holder.insert(key, holder[key])
        text = self._value(key, holder[key], random)
        holder[key] = _HOLE
        if roll > 0.88 and holder is not root:
            del holder[key]
        written = json.dumps(root[0]).replace(json.dumps(_HOLE), text)
        start, end = _find_json(unit).span()
        return unit[:start] + written.encode() + unit[end:]

    def _value(self, key, old, random):
        """The JSON to put in the place of `old`."""
        roll, text = random.random(), json.dumps(old)
        if roll < 0.4:
            return random.choice(_ODD_VALUES)
        if roll < 0.7:
            return random.choice(self._values.get(key) or self._values[random.choice(self._keys)])
        if roll < 0.8:
            return json.dumps(random.choice(self._words))
        if roll < 0.9:
            return json.dumps(self._altered(old, random))
        depth, (start, end) = random.choice(_DEPTHS), random.choice(["[]", ('{"a":', "}")])
        return start * depth + text + end * depth

    def _altered(self, old, random):
        if isinstance(old, str):
            scratched = self._scratched(old.encode(errors="surrogatepass"), random)
            return scratched.decode(errors="surrogateescape")
        return old + random.choice((-1, 1)) if type(old) is int else json.dumps(old)


def _find_json(unit):
    return _JSON.search(unit) or _SETTING.search(unit)


def _parsed(unit):
    """A list that holds the unit's JSON, or `None` if it has none that is easy to rewrite."""
    found = _find_json(unit)
    try:
        root = [json.loads(found[0])] if found else None
    except (ValueError, RecursionError):
        return None
    return root if root and _depth(root) < 300 else None


def _depth(root):
    depth, level = 0, [root]
    while level := [item[key] for item in level for key in _keys(item)]:
        depth += 1
    return depth


def _places(root):
    places = [(root, key) for key in _keys(root)]
    for holder, key in places:  # which grows meanwhile
        places += [(holder[key], inner) for inner in _keys(holder[key])]
    return places


def _keys(value):
    return value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)


def _words_in(path):
    """Short strings and the names of fields: what the code may look for in its input."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if len(node.value) < 50:
                yield node.value
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
