"""Workloads of agent.go, and what it prints."""

import json

from kubernetes.cluster import resource
from kubernetes.pods import pod

AGENT_IMAGE = "test-agent:test"
PORT, GREETING_PORT = 8080, 5432


class Outcome:
    """Of one call. `status` is 0 if no response came, and `body` is then the reason."""

    def __init__(self, line):
        self.line = line
        printed = json.loads(line)
        self.url, self.status, self.body = printed["url"], printed["status"], printed["body"]

    def __repr__(self):
        return self.line

    def seen(self, member):
        """The `pod`, `sender`, `user` or `key` that the agent has answered with."""
        assert self.status == 200, self
        return json.loads(self.body)[member]


def deployment(name, arguments, replicas=1, annotations=None, container=None, **spec):
    """Its pods pass `restricted`. The annotations' names are without their prefix."""
    container = {"image": AGENT_IMAGE, "args": arguments, **(container or {})}
    template = pod("agent", {"app": name}, annotations, container, securityContext={"runAsUser": 1000}, **spec)
    del template["metadata"]["name"]
    template = {"metadata": template["metadata"], "spec": template["spec"]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return resource("Deployment", name, spec=spec) | {"apiVersion": "apps/v1"}


def agent(name, host="", container=None, **options):
    """By default as most are written: it listens on every address, and the kubelet probes it there."""

    def probe(path, period):
        return {"httpGet": {"path": path, "port": "http"}, "periodSeconds": period, "timeoutSeconds": 10}

    container = {
        "ports": [{"name": "http", "containerPort": PORT}],
        "readinessProbe": probe("/ready", 3),
        "livenessProbe": probe("/healthz", 20),
        **(container or {}),
    }
    return deployment(name, ["serve", host], container=container, **options)


def caller(name):
    """It declares no port, so it is no agent that others can call."""
    return deployment(name, ["serve", ""])


def stateful_agent(name, **options):
    workload = agent(name, annotations={"state-claim": "state"}, **options)
    workload["spec"]["volumeClaimTemplates"] = [claim("state")]
    return workload | {"kind": "StatefulSet"}


def claim(name):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "100Mi"}}}
    return resource("PersistentVolumeClaim", name, spec=spec)


def service(name, app, **spec):
    ports = [{"name": "http", "port": 80, "targetPort": PORT}, {"name": "greeting", "port": GREETING_PORT}]
    return resource("Service", name, spec={"selector": {"app": app}, "ports": ports, **spec})
