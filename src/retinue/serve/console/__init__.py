"""The console: a page of static files, and the reads that only that page makes."""

from retinue.serve.console import pages, reads

OPERATIONS = [*pages.OPERATIONS, *reads.OPERATIONS]
