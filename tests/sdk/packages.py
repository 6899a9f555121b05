"""Builds and installs each SDK as its users would, and gives the command that runs a program against it."""

import shutil
import subprocess
import sys

from harness import ROOT, program

SDK = ROOT / "sdk"


def run(*argv, cwd):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Package:
    def __init__(self, folder):
        self.folder = folder
        self.install()


class Python(Package):
    scenario = "agent.py"

    def install(self):
        # An environment with nothing else in it, not even pip.
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=self.folder)
        self.python = self.folder / "venv/bin/python"
        run(sys.executable, "-m", "flit_core.wheel", "--outdir", self.folder, SDK / "python", cwd=self.folder)
        [self.wheel] = self.folder.glob("*.whl")
        run(sys.executable, "-m", "pip", "--python", self.python, "install", "--no-index", self.wheel, cwd=self.folder)

    def command(self, source):
        return [self.python, source]


class Node(Package):
    scenario = "agent.mjs"

    def install(self):
        (self.folder / "package.json").write_text("{}")
        archive = run(program("npm"), "pack", "--silent", SDK / "node", cwd=self.folder).strip()
        run(program("npm"), "install", "--offline", "--no-audit", archive, cwd=self.folder)

    def command(self, source):
        return [program("node"), shutil.copy(source, self.folder)]


class Go(Package):
    scenario = "go/main.go"

    def install(self):
        run(program("go"), "mod", "init", "user", cwd=self.folder)
        module = "a2a-sidecar/sdk/go"
        run("go", "mod", "edit", f"-require={module}@v0.0.0", f"-replace={module}={SDK / 'go'}", cwd=self.folder)

    def command(self, source):
        run("go", "build", "-o", source.stem, shutil.copy(source, self.folder), cwd=self.folder)
        return [self.folder / source.stem]


class Java(Package):
    scenario = "Scenario.java"

    def install(self):
        self.compile("classes", *SDK.glob("java/src/main/java/**/*.java"))
        run(program("jar"), "--create", "--file", "a2a-sidecar.jar", "-C", "classes", ".", cwd=self.folder)

    def compile(self, output, *arguments):
        options = ["-J-XX:TieredStopAtLevel=1", "--release", 17, "-encoding", "UTF-8", "-d", output]
        run(program("javac"), *options, *arguments, cwd=self.folder)

    def command(self, source):
        self.compile("user", "-cp", "a2a-sidecar.jar", source)
        return [program("java"), "-cp", f"{self.folder}/a2a-sidecar.jar:{self.folder}/user", source.stem]


PACKAGES = {"python": Python, "node": Node, "go": Go, "java": Java}
