"""The process that turns a page's HTML into Markdown. It reads JSON on stdin, and prints the text."""

import json
import sys
from contextlib import suppress
from urllib.parse import urljoin

from bs4 import BeautifulSoup
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from agentcli.tools.web import charsets

_NOT_CONTENT = ["script", "style", "template", "svg", "iframe", "nav"]


def to_markdown(html: bytes, charset: str | None, url: str) -> str:
    """Converts a page, with its links made absolute so that the model can follow them."""
    if not charsets.is_known(charset):
        charset = EncodingDetector.find_declared_encoding(html, is_html=True)
        if charset and charset.startswith("utf-16"):  # then the label could not have been read as ASCII
            charset = "utf-8"
    soup = BeautifulSoup(
        charsets.decode(html, charset) if charsets.is_known(charset) else html, "html.parser"
    )
    for tag in soup.find_all(_NOT_CONTENT):
        tag.extract()
    if soup.title:
        soup.title.name = "p"  # otherwise it runs into the first words of the body
    for name, attribute in (("a", "href"), ("img", "src")):
        for tag in soup.find_all(name):
            link = str(tag.attrs.pop(attribute, "")).strip()
            if link and not link.startswith(("#", "data:", "javascript:")):
                with suppress(ValueError):
                    tag[attribute] = urljoin(url, link)
    converter = MarkdownConverter(
        heading_style="atx", bullets="-", escape_underscores=False, escape_asterisks=False
    )
    try:
        return converter.convert_soup(soup)
    except RecursionError:  # tags that are never closed nest without end
        return soup.get_text("\n", strip=True)


if __name__ == "__main__":
    page = json.load(sys.stdin.buffer)
    text = to_markdown(page["bytes"].encode("latin-1"), page["charset"], page["url"])
    sys.stdout.buffer.write(text.encode(errors="replace"))
