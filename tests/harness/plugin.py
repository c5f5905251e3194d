"""Running the kubectl plugin as a user does."""

import json
import subprocess
import sys

PLUGIN = (sys.executable, "-m", "control.dpctl.plugin.main")


class Plugin:
    """The plugin, with the options that lead it to one cluster."""

    def __init__(self, *options):
        self.command = [*PLUGIN, *map(str, options)]

    @classmethod
    def on(cls, nodes):
        return cls(*(f"--state-dir={node.state_dir}" for node in nodes))

    def run(self, *arguments, text=True):
        return subprocess.run(
            [*self.command, *map(str, arguments)], capture_output=True, text=text, timeout=200
        )

    def output(self, *arguments, code=0):
        done = self.run(*arguments)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def json(self, *arguments, code=0):
        return json.loads(self.output(*arguments, "-o", "json", code=code))

    def flows(self, *arguments):
        return [json.loads(line) for line in self.output("flows", *arguments, "-o", "json").splitlines()]

    def start(self, *arguments):
        command = [*self.command, *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
