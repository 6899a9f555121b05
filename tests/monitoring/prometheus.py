"""A real Prometheus, and the chart's files for it."""

import json
from urllib.parse import urlencode

import yaml
from core.test_examples import blocks
from harness import ROOT, fetch, free_port, program, wait_for

FILES = ROOT / "charts/a2a-sidecar/files"
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
[GROUP] = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}


class Prometheus:
    """It has the config that the docs show, with these rules, and a sidecar or a list of them for each name."""

    def __init__(self, mesh, sidecars, rules):
        config = yaml.safe_load(blocks("docs/guides/monitoring.md", "yaml")[0])
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        [job] = config["scrape_configs"]
        [label] = job["static_configs"][0]["labels"]
        job["static_configs"] = [
            {"targets": [sidecar.metrics], "labels": {label: name}}
            for name, replicas in sidecars.items()
            for sidecar in (replicas if isinstance(replicas, list) else [replicas])
        ]
        (mesh.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (mesh.folder / config["rule_files"][0]).write_text(yaml.safe_dump({"groups": [GROUP | {"rules": rules}]}))
        self.address = f"127.0.0.1:{(port := free_port())}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self.address}"]
        mesh.spawn(program("prometheus"), *flags, port=port)
        wait_for(lambda: fetch(self.address, "GET", "/-/ready").status == 200, "Prometheus", seconds=90)
        wait_for(lambda: len(self.query("up == 1")) == len(job["static_configs"]), "the first scrapes", seconds=90)

    def get(self, path, **parameters):
        response = fetch(self.address, "GET", f"/api/v1/{path}?{urlencode(parameters)}")
        assert response.status == 200, (parameters, response.body)
        return response.json["data"]

    def query(self, expression):
        """Each series of the answer, as its labels and its value."""
        return [(one["metric"], float(one["value"][1])) for one in self.get("query", query=expression)["result"]]

    def alerts(self):
        return [alert for alert in self.get("alerts")["alerts"] if alert["state"] == "firing"]
