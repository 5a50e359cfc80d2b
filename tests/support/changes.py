"""A thread, t, whose changes in a checkout are shown and taken back."""

from support.server import call, say


def work(checkout, *steps, flags=("-y",), code=0):
    """Takes one turn. A string is a shell line."""
    replies = [call("shell", command=step) if isinstance(step, str) else step for step in steps]
    checkout.home.server.script(*replies, say("Done."))
    return checkout.run("run", *flags, "--thread", "t", "go", code=code)


def after(action, reply):
    """Has the user do something while the model gives a reply."""
    reply.body.insert(0, action)
    return reply


def diff(checkout, *flags):
    return checkout.run("threads", "diff", "t", *flags).out


def restore(checkout, *flags, code=0):
    return checkout.run("threads", "restore", "t", "-y", *flags, code=code).err
