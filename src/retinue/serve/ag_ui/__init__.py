"""The AG-UI protocol, version 1.0, for ready-made chat front ends."""

from retinue.serve.ag_ui.route import OPERATIONS

__all__ = ["OPERATIONS"]
