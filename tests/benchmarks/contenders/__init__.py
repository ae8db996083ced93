"""One server, written five ways.

Each has 100 tools: ``add``, ``posts_list`` and 98 that only fill the listing. All but
the floor look the bearer token up in a dict, through their own way to authenticate.
"""

import gc
import os

# A process makes one full collection soon after it starts, and none once it has stopped
# growing. In a short round, that one would count as a tenth of some job's time.
gc.set_threshold(*gc.get_threshold()[:2], 10**6)

TOKENS = {"ann": 1}
FILLERS = [f"search_{number}" for number in range(98)]
FILLER_TEXT = "Search the archive for documents that match a query, best first."
COLUMNS = ["id", "title", "body", "status", "views", "author_id"]


def database_path():
    return os.environ["BENCHMARK_DATABASE"]
