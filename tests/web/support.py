"""What several of these tests share."""

import re

# Markup, a quote for each context, and characters that a URL gives a meaning.
HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;/?#%41"


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def rows(within, *texts):
    """The rows of a table's body that have all these texts."""
    found = within.locator("tbody tr:not(.below)")
    for text in texts:
        found = found.filter(has_text=text)
    return found


def tile(page, title):
    return page.locator(".tile", has=page.get_by_role("heading", name=title)).locator("b")


def tab(page, title):
    return page.get_by_role("navigation").get_by_role("link", name=re.compile(f"^{title}"))


def answer_dialog(page, accept):
    page.once("dialog", lambda dialog: dialog.accept() if accept else dialog.dismiss())
