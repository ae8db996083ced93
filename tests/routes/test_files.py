"""Files as the arguments of a form, and as the result of a route."""

from base64 import b64encode
from io import BytesIO

import pytest
import wtforms
from flask import Response, flash, redirect, request, send_file
from flask_wtf import FlaskForm
from flask_wtf.file import FileAllowed, FileField, FileRequired, MultipleFileField

BINARY = b"\xfb\xff\x00\r\n--"
ENCODED = b64encode(BINARY).decode()


class UploadForm(FlaskForm):
    note = wtforms.StringField()
    file = FileField(validators=[FileRequired(), FileAllowed(["csv", "png"])])
    more = MultipleFileField()


@pytest.fixture
def uploads(site):
    @site.route("/", "POST", form=UploadForm)
    def view():
        if not (form := UploadForm()).validate():
            return "The form again."

        files = [form.file.data, *(form.more.data or ())]
        read = [[f.filename, f.mimetype, f.read().decode("latin-1")] for f in files]
        return {"note": form.note.data, "files": read}

    return site


def test_upload(uploads):
    text = {"filename": 'é "x".csv', "text": "a,b\n"}
    binary = {"filename": "b", "mime_type": "image/png", "base64": ENCODED}
    assert uploads.schema()["required"] == ["file"]
    assert uploads.value(note="é", file=text, more=[binary]) == {
        "note": "é",
        "files": [
            ['é "x".csv', "text/csv", "a,b\n"],
            ["b", "image/png", BINARY.decode("latin-1")],
        ],
    }


@pytest.mark.parametrize(
    "encoded", [f"data:image/png;base64,{ENCODED}", "-_8A\nDQotLQ", f"{ENCODED}\n"]
)
def test_spellings_of_base64(uploads, encoded):
    value = uploads.value(file={"filename": "a.png", "base64": encoded, "text": None})
    assert value["files"][0][2] == BINARY.decode("latin-1")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("a.csv", "Must be an object"),
        ({"filename": "a.csv"}, "either 'text' or 'base64'"),
        ({"filename": "a.csv", "text": "a", "base64": "YQ=="}, "either 'text'"),
        ({"filename": "a.csv", "base64": "no!"}, "not valid base64"),
        ({"filename": "../a.csv", "text": ""}, "without a folder"),
        ({"filename": "a\r\nb.csv", "text": ""}, "without a folder"),
        ({"filename": "a.csv", "text": "", "mime_type": "a/b\nc"}, "media type"),
        ({"filename": "a.csv", "text": "", "mimeType": "a/b"}, "mean 'mime_type'"),
        ({"filename": "a.exe", "text": "a"}, "approved extension"),
    ],
)
def test_bad_upload(uploads, file, message):
    code, text = uploads.error(file=file)
    assert (code, text[:6]) == ("invalid_input", "file: ")
    assert message in text


def test_upload_counts_against_the_input_budget(make_site):
    site = make_site(MCP_MAX_INPUT_BYTES=2000)
    site.route("/", "POST", form=UploadForm)(lambda: dict(request.form))
    file = {"filename": "a.csv", "text": "x" * 2000}
    assert site.error(file=file)[0] == "input_too_large"


def resource(name, kind):
    contents = {"uri": f"attachment:///{name}", "mimeType": kind, "blob": ENCODED}
    return {"type": "resource", "resource": contents}


@pytest.mark.parametrize(
    ("name", "content", "block"),
    [
        ("a.csv", "é,b".encode(), {"type": "text", "text": "é,b"}),
        ("a.csv", "é,b".encode("utf-8-sig"), {"type": "text", "text": "é,b"}),
        ("a.html", b"<p>", {"type": "text", "text": "<p>"}),
        ("a.json", b"[1]", {"type": "text", "text": "[1]"}),
        ("a.png", BINARY, {"type": "image", "data": ENCODED, "mimeType": "image/png"}),
        ("a b.pdf", BINARY, resource("a%20b.pdf", "application/pdf")),
        ("a.txt", BINARY, resource("a.txt", "text/plain")),
        ("a.csv.gz", BINARY, resource("a.csv.gz", "application/gzip")),
    ],
)
def test_file_result(site, name, content, block):
    site.route("/", result="file")(
        lambda: send_file(BytesIO(content), download_name=name)
    )
    assert site.wire.call("view")["content"] == [block]


@pytest.mark.parametrize("charset", ["windows-1252", '"UTF-16"', "utf-8"])
def test_the_apps_charset_counts(site, charset):
    """Werkzeug adds a second charset to the one that is given with the type."""
    content, kind = "é,€".encode(charset.strip('"')), f"text/csv; charset={charset}"
    site.route("/", result="file")(lambda: send_file(BytesIO(content), mimetype=kind))
    assert site.wire.call("view")["content"] == [{"type": "text", "text": "é,€"}]


@pytest.mark.parametrize(("headers", "read"), [({}, 3), ({"Content-Length": 10**6}, 1)])
def test_large_file_is_not_read_whole(make_site, headers, read):
    site, chunks = make_site(MCP_MAX_OUTPUT_BYTES=2500), iter(range(1000))
    body = (b"x" * 1000 for _ in chunks)
    site.route("/", result="file")(lambda: Response(body, headers=headers))
    assert site.error()[0] == "output_too_large"
    assert next(chunks) == read


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (("x" * 5000, 404), "not_found"),
        (("x" * 2400, {"Content-Type": "image/png"}), "output_too_large"),
        (("", {"X-Sendfile": "/a"}), "internal"),
        (("", 302, {"Location": "/a"}), "tool_error"),
    ],
)
def test_no_file(make_site, reply, code):
    site = make_site(MCP_MAX_OUTPUT_BYTES=2500)
    site.route("/", result="file")(lambda: reply)
    assert site.error()[0] == code


@pytest.mark.parametrize(
    ("result", "category", "reply", "text"),
    [
        ("file", "error", redirect("/a"), "No."),
        ("file", "danger", "<p>A page.", "No."),
        (
            "file",
            "message",
            redirect("/a"),
            "The view redirected, and sent no file. No.",
        ),
        (None, "error", redirect("/a"), "No."),
    ],
)
def test_refusal_by_flash(site, result, category, reply, text):
    site.route("/", result=result)(lambda: flash("No.", category) or reply)
    assert site.error() == ("tool_error", text)


def test_a_forms_page_is_not_the_file(site):
    """The page shows prefilled values."""

    class ExportForm(FlaskForm):
        account = wtforms.StringField()
        year = wtforms.IntegerField()

    @site.app.route("/", methods=["GET", "POST"])
    @site.mcp.expose("view", access=True, method="POST", form=ExportForm, result="file")
    def view():
        form = ExportForm(account="secret", year=1)

        if form.validate_on_submit() and form.year.data == 2025:
            return send_file(BytesIO(b"a,b"), download_name="a.csv")

        return str(form.account)

    assert site.wire.call("view", {"year": 2025})["content"][0]["text"] == "a,b"
    assert site.value(year=1999) == {"redirect": None, "messages": [], "stored": False}
