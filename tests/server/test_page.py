"""The page in Chromium, at a phone's size. AGENTCLI_SCREENSHOTS names a folder for a picture of each state."""

import os
import shutil
import threading

import pytest

from support.project import Checkout
from support.sandbox import needs_bubblewrap
from support.served import Served
from support.server import call, calls, refuse, say

pytestmark = pytest.mark.skipif(not os.environ.get("AGENTCLI_TEST_SERVE"), reason="set AGENTCLI_TEST_SERVE=1")

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]


class Phone:
    def __init__(self, page):
        self.page = page
        self.requests, self.errors = [], []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())

    def sees(self, text):
        self.page.locator("main, #offline").get_by_text(text).filter(visible=True).first.wait_for()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def follow(self, name):
        self.page.get_by_role("link", name=name).click()

    def tap_twice(self, name):
        self.button(name).evaluate("button => { button.click(); button.click(); }")

    def read_question(self, text):
        self.page.get_by_role("region", name="Question").get_by_text(text).filter(
            visible=True
        ).first.wait_for()
        self.page.wait_for_timeout(750)  # the page takes no answer to a question that has just appeared

    def shows(self, state, text):
        self.sees(text)
        assert self.page.evaluate("document.documentElement.scrollWidth") == 390, "it scrolls sideways"
        for scheme in ("dark", "light") if (folder := os.environ.get("AGENTCLI_SCREENSHOTS")) else ():
            self.page.emulate_media(color_scheme=scheme)
            self.page.screenshot(path=f"{folder}/{state}-{scheme}.png")


@pytest.fixture
def phone():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        size = {"width": 390, "height": 720}
        yield (opened := Phone(browser.new_page(viewport=size, is_mobile=True, has_touch=True)))
        browser.close()
    assert not opened.errors


def test_signing_in_and_following_a_conversation(home, server, phone):
    served, page, more = Served(home), phone.page, threading.Event()
    page.goto(served.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    phone.shows("sign-in", "not this server’s token")
    page.goto(f"{served.url}#token={served.token}")
    phone.shows("empty", "Nothing is running")
    assert served.token not in page.url + page.evaluate("JSON.stringify(localStorage) + document.cookie")
    phone.follow("New task")
    phone.shows("no-project", "No git project")
    page.goto(f"{served.url}#thread=missing")
    phone.shows("no-thread", "'missing'")
    phone.follow("Back")

    markup = f'<img src="{server.url}/a"><script>alert(1)</script> ![b]({server.url}/b) [c]({server.url}/c)'
    server.script(
        call("echo", text=markup), say(markup, " one", lambda: more.wait(60), " two"), refuse(400, "No model")
    )
    home.run("run", "--detach", "--thread", "t", "Show <b>markup</b>")
    phone.follow("Show <b>markup</b>")
    phone.shows("streaming", "/c) one")
    served.stop()
    phone.shows("offline", "Connection lost")
    more.set()
    served = Served(home, port=served.port)
    phone.sees("one two")
    assert page.locator(".text").all_text_contents() == [
        "You: Show <b>markup</b>",
        f"Agent: {markup} one two",
    ]
    assert all(each.startswith(served.url) for each in phone.requests) and len(server.requests) == 2

    page.get_by_label("Message").fill("Again")
    phone.tap_twice("Send")
    phone.shows("failed", "No model")
    assert server.requests[-1].text.count("Again") == 1
    phone.follow("Changes")
    phone.shows("no-changes", "changed no files")
    phone.follow("Back")

    server.script(call("job", name="a"), say("It has started."))
    page.get_by_label("Message").fill("Start the job")
    page.keyboard.press("Control+Enter")
    phone.shows("waiting", "job running")
    phone.button("Stop").click()
    phone.button("Stop").wait_for(state="hidden")
    phone.shows("stopped", "it was stopped")
    assert [job["status"] for job in home.jobs()] == ["cancelled"]


@needs_bubblewrap
def test_a_task_from_its_start_to_its_landing(home, server, phone):
    project, page = Checkout(home), phone.page
    project.commit({"retry.py": "def delay(attempt):\n    return 2 ** attempt\n"})
    project.git("config", "user.name", "Test")
    project.git("config", "user.email", "test@example.com")
    prices = "prices.m = { input = 300, output = 1500 }"
    project.configure(f'{prices}\n[projects."{project.dir}"]\ncheck = "grep -q min retry.py"\n')
    server.script(
        call("ask_user", question="How long may the longest wait be?", options=["30 seconds", "5 minutes"]),
        call("read_file", path="retry.py"),
        call("edit_file", path="retry.py", old_text="2 ** attempt", new_text="min(2 ** attempt, 30)"),
        calls(
            *(
                ("shell", {"command": f"echo 30 > ~/{name}", "outside_sandbox": True})
                for name in (".retry-limit", ".profile")
            )
        ),
        say("The wait in `delay` now stops growing at **30 seconds**."),
    )
    page.goto(Served(home, token=None).link)
    phone.follow("New task")
    page.get_by_label("What should be done?").fill("Cap the wait between retries")
    phone.shows("new-task", "a worktree of its own")
    phone.tap_twice("Start")
    phone.read_question("longest wait")
    phone.shows("question", "5 minutes")
    phone.button("30 seconds").click()

    phone.read_question("~/.retry-limit")
    phone.shows("approval", "outside the sandbox")
    phone.follow("Back")
    phone.shows("list", "Needs you")
    phone.follow("Cap the wait")
    phone.read_question("~/.retry-limit")
    phone.tap_twice("Approve")
    phone.read_question("~/.profile")
    page.get_by_label("Reason").fill("Not that one")
    phone.button("Deny").click()
    phone.button("Land").wait_for()
    phone.shows("done", "check passed")
    phone.sees("$0.05")
    assert (home.dir / ".retry-limit").exists() and not (home.dir / ".profile").exists()
    assert "Not that one" in server.requests[-1].text and len(home.status("--all")) == 1

    phone.follow("Changes")
    phone.shows("diff", "+    return min(2 ** attempt, 30)")
    phone.follow("Back")
    phone.tap_twice("Land")
    phone.sees("taken")
    phone.button("Stop").wait_for(state="hidden")
    phone.shows("landed", "landed on trunk")
    assert "min(" in project.read("retry.py") and project.git("rev-list", "--count", "trunk") == "2\n"
