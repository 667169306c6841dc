"""A simulator that takes memory when it is told to, itself or in other processes."""

import os
import subprocess
import sys
import threading
import time

import gymnasium

from sims import Walk

MIB = 1 << 20


class Hungry(Walk):
    def __init__(self, at_build=0, at_third_step=0):
        super().__init__(length=1000, remember=False)
        self.held, self.at_third_step = [], at_third_step
        self.take(at_build)

    def step(self, action):
        if self.time == 2:
            self.take(self.at_third_step)
        return super().step(action)

    def take(self, mebibytes, then_wait=0):
        self.held.append(bytearray(b"x") * (mebibytes * MIB))
        time.sleep(then_wait)

    def take_in_a_detached_grandchild(self, mebibytes):
        script = "import os, time\nos.setsid()\nif pid := os.fork(): print(pid)\n"
        script += f"else: os.close(1); time.sleep(0.3); held = b'x' * {mebibytes * MIB}; time.sleep(100)"
        return int(subprocess.run([sys.executable, "-S", "-c", script], stdout=subprocess.PIPE).stdout)

    def share_with(self, children, threads):
        """Each child writes to all its pages once `write` exists, which raises no process's RSS."""
        for _ in range(children):
            if not os.fork():
                while not os.path.exists("write"):
                    time.sleep(0.05)
                for block in self.held:
                    block[::4096] = bytes(len(block[::4096]))
                time.sleep(100)
                os._exit(0)
        for _ in range(threads):
            threading.Thread(target=time.sleep, args=(100,), daemon=True).start()


gymnasium.register("Hungry-v0", Hungry)
