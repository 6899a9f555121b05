"""Calls the inventory 100 times, and counts the versions that answer. urllib finds the sidecar by HTTP_PROXY."""

import json
from collections import Counter
from urllib.request import urlopen

print(json.dumps(Counter(json.load(urlopen("http://inventory.agent/stock"))["version"] for _ in range(100))))
