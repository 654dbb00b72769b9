"""Builds HTML as an element tree, which escapes all text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring


def make_element(name: str, /, *content: Element | str, **attributes: str) -> Element:
    """Create the element `name`. A trailing underscore is stripped from attribute names, as in `class_`."""
    element = Element(name, {key.rstrip("_"): value for key, value in attributes.items()})
    for part in content:
        if isinstance(part, Element):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + part
        else:
            element.text = (element.text or "") + part
    return element


def make_table(header: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    head = make_element("thead", make_element("tr", *(make_element("th", name) for name in header)))
    body = make_element("tbody", *(make_element("tr", *(make_element("td", cell) for cell in row)) for row in rows))
    return make_element("div", make_element("table", head, body), class_="scrolls")


def serialize_document(root: Element) -> bytes:
    return b"<!doctype html>\n" + tostring(root, "unicode", method="html").encode("utf-8", "replace")
