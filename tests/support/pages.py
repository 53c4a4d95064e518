"""Reads the report and letters as a person would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return sum(link.startswith("data:image/png") for link in self.links)


def report_of(cli, directory, *flags):
    cli("report", directory, *flags)
    return Page(directory / "report.html")


def letter_of(cli, directory, request):
    cli("report", directory, "--request", request)
    return " ".join(Page(directory / "letters" / f"{request}.html").text.split())
