"""Decodes a page as a browser does, for which a label such as gb2312 or iso-8859-1 names a larger set."""

import webencodings


def is_known(label: str | None) -> bool:
    return bool(_lookup(label))


def decode(body: bytes, label: str | None) -> str:
    """A byte order mark wins over the label, and an unknown label means UTF-8."""
    encoding = _lookup(label) or webencodings.UTF8
    # The Encoding Standard reads GBK with the decoder of its superset, and the library does not.
    return str(webencodings.decode(body, "gb18030" if encoding.name == "gbk" else encoding)[0])


def _lookup(label: str | None) -> webencodings.Encoding | None:
    """Servers written in Python say latin-1, which the standard knows only as latin1."""
    return webencodings.lookup((label or "").lower().replace("latin-", "latin"))
