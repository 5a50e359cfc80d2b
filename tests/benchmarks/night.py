"""What a night of 30 tasks costs, beside one of three. See docs/performance.md.

PYTHONPATH=tests python tests/benchmarks/night.py
"""

import tempfile
import time
from pathlib import Path

from support import night
from support.home import Home, wait_for
from support.project import Checkout
from support.server import ModelServer


def seconds_for(count):
    """Times tasks that do not conflict, from `start` to the end of the last process."""
    server = ModelServer()
    server.script(night.agent)
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder), server)
        checkout = Checkout(home)
        checkout.commit({f"tests/{number}.py": "pass\n" for number in range(500)})
        checkout.git("config", "user.name", "User")
        checkout.git("config", "user.email", "user@example.com")
        (backlog := home.dir / "backlog").write_text(
            "".join(f"Task {5 * each + 4}: add\n" for each in range(count))
        )
        start = time.perf_counter()
        checkout.run("start", "--check", "true", "--land", "--each", backlog)
        wait_for(lambda: time.sleep(0.1) or not home.processes("--detach"), seconds=600)
        seconds = time.perf_counter() - start
        assert int(checkout.git("rev-list", "--count", "HEAD")) == count + 1
        home.close()
    server.close()
    return seconds


if __name__ == "__main__":
    few, many = sorted(seconds_for(3) for _ in range(3))[1], seconds_for(30)
    print(f"3 tasks: {few:.1f} s. 30 tasks: {many:.1f} s, or {many / few:.1f} times as long")
