"""``search`` finds words, whatever their case and accents."""

import random
import re
from pathlib import Path
from unicodedata import normalize

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from flask_questpie_mcp import ConfigurationError
from tests.collections.shop import Base, Customer, open_shop, serve_shop
from tests.collections.site import ids, walk

PEOPLE = [
    ("Luís", "Gonçalves"),
    ("LUIS", "Rojas"),
    ("Jose\u0301e", "O\u2019Neil"),
    ("Bjørn", "Strauß"),
    ("Łukasz", "Ærø"),
    ("ПЁТР", "Οδυσσέας"),
    ("Nguyễn", "山田太郎"),
    ("İpek", "50%_a.b[c]\\^-"),
    ("한국", "がっこう"),
]
FOUND = {
    "luis goncalves": [1],
    "  GONÇALVES\tLuís ": [1],
    "luis": [1, 2],
    "lui\u0301s roj": [2],
    "luis strauss": [],
    '"luis rojas"': [2],
    "“Rojas, Luis”": [2],
    'luis"': [],
    ",": [],
    "josée o'neil": [3],
    "bjorn STRAUSS": [4],
    "bjørn strauß": [4],
    "lukasz aero": [5],
    "петр οδυσσεασ": [6],
    "nguyen 田太": [7],
    "ipek 50%_a.b[c]\\^-": [8],
    "한 がっ": [9],
    "하": [],
    50: [8],
    "l_is": [],
    "l.is": [],
    ".*": [],
    "(": [],
    "😀": [],
    " ": list(range(1, 10)),
}
#: Latin, Greek, Armenian, Hebrew, Arabic, Indic, Tibetan, Hangul, kana, symbols, emoji.
BLOCKS = [
    *((0x21, 0x7E), (0xA1, 0x24F), (0x300, 0x3FF), (0x531, 0x587), (0x591, 0x5EA)),
    *((0x620, 0x65F), (0x900, 0x9FF), (0xF40, 0xF84), (0x1100, 0x11FF)),
    *((0x1E00, 0x1FFF), (0x2100, 0x22FF), (0x3041, 0x30FF), (0xAC00, 0xD7A3)),
    *((0xF900, 0xFB4F), (0xFF01, 0xFF9F), (0x1F600, 0x1F64F)),
]


class Texts(orm.DeclarativeBase):
    pass


class Text(Texts):
    __tablename__ = "text"

    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    body: orm.Mapped[str] = orm.mapped_column(sa.Text)


def test_words(site):
    site.create(Base, *(Customer(first=a, last=b, email="") for a, b in PEOPLE))
    wire = serve_shop(site)
    found = {
        text: ids(wire.value("customers_list", {"search": text})) for text in FOUND
    }
    assert found == FOUND
    assert wire.value("customers_count", {"search": "luis"}) == {"count": 2}
    assert len(walk(wire, "customers_list", search="luis", limit=1)) == 2

    with site.context() as ctx:
        customers = ctx.collections.customers
        assert ids(customers.list({"id": {"gt": 1}}, search="luis")) == [2]
        assert customers.count(search="luis") == {"count": 2}
        assert customers.aggregate(search="luis")["groups"] == [{"count()": 2}]


def serve_texts(site, texts):
    """Return a function that gives the texts for which a listing has a record."""
    site.create(Texts, *(Text(id=i, body=text) for i, text in enumerate(texts, 1)))
    wire = site.collection(
        "texts", Text, fields=["id", "body"], search=["body"], access=True
    )
    return lambda **arguments: [
        each["body"] for each in walk(wire, "texts_list", limit=100, **arguments)
    ]


def test_characters_that_fold_to_other_letters(site):
    minutes, school = normalize("NFD", "회의록"), normalize("NFD", "がっこう")
    expected = {
        "ﬁnance": ["ﬁnance", "Finance"],
        "FINANCE": ["ﬁnance", "Finance"],
        "inan": ["ﬁnance", "Finance"],
        "office": ["oﬃce", "oﬀice"],
        "fice": ["oﬃce", "oﬀice"],
        "Երևան": ["Երևան", "ԵՐԵՒԱՆ"],
        "회의록": [minutes, "회의록"],
        minutes: [minutes, "회의록"],
        "의로": [],
        "がっ": [school],
        "か": [],
        "stras": ["Straße"],
        "se": ["Straße"],
        "strase": [],
        "strassse": [],
        "messstelle": ["Meßstelle"],
        "𐐨": ["𐐀"],
        "ａｂ": ["ＡＢＣ"],
    }
    texts = list(dict.fromkeys(text for found in expected.values() for text in found))
    find = serve_texts(site, texts)
    assert {word: find(search=word) for word in expected} == expected


def test_any_text_is_found_by_itself(site):
    rng = random.Random(7)
    texts = []

    for _ in range(60):
        first, last = rng.choice(BLOCKS)
        letters = [chr(rng.randint(first, last)) for _ in range(4)] + list("sßfﬁ\u0301")
        text = "".join(rng.choices(letters, k=rng.randint(1, 9)))
        texts.append(rng.choice([text, normalize("NFD", text), text.upper()]))

    find = serve_texts(site, texts)

    for text in texts:
        assert text in find(search=text), ascii(text)
        assert text in find(where={"body": {"contains": text}}), ascii(text)


@pytest.mark.parametrize(
    "text", ["s" * 200, "ß" * 100, "ae" * 100, "각" * 200], ids=len
)
def test_the_longest_words_are_found(site, text):
    assert serve_texts(site, [text, text[1:]])(search=text) == [text]


def test_patterns_match_composed_and_decomposed_text(site):
    both = [normalize(form, "Le café") for form in ("NFC", "NFD")]
    find = serve_texts(site, [*both, "Le thé"])

    for word in (normalize(form, "café") for form in ("NFC", "NFD")):
        for test in {"contains": word}, {"endsWith": word}, {"like": f"%{word}"}:
            assert find(where={"body": test}) == both

        assert find(where={"body": {"notIlike": f"%{word}%"}}) == ["Le thé"]


def test_patterns_ignore_the_case_of_a_final_sigma(site):
    both = ["1 Σ", "1 \u03c2"]
    find = serve_texts(site, [*both, "1 s"])

    for sigma in "Σ\u03c3\u03c2":
        assert find(where={"body": {"endsWith": f" {sigma}"}}) == both

    assert find(where={"body": {"like": "%Σ"}}) == both[:1]


def test_hidden_fields_are_not_searched(lite):
    """With none left, it is as if the collection had no search."""
    open_shop(lite, orders=5)

    def answers(**customers):
        wire = serve_shop(lite, {"customers": customers})
        return wire.tools(), wire.error("customers_list", {"search": "example"})

    hidden = {"email": {"read": lambda ctx: False}}
    assert answers(search=["email"], field_access=hidden) == answers(
        search=(), field_access=hidden
    )


def test_refused(lite):
    wire = serve_shop(open_shop(lite, orders=5))
    cursor = wire.value("customers_list", {"search": "a", "limit": 1})["nextCursor"]

    for arguments, expected in [
        ({"search": "a b c d e f g h i"}, "at most 8 words"),
        ({"search": "a" * 201}, "at most 200 characters"),
        ({"search": "ß" * 101}, "at most 200 letters"),
        ({"search": "a\x00"}, "NUL"),
        ({"search": {"a": 1}}, "search: Not a valid string"),
        ({"search": "e", "cursor": cursor}, "another listing"),
    ]:
        code, text = wire.error("customers_list", arguments)
        assert (code, expected in text) == ("invalid_input", True), text


@pytest.mark.parametrize(
    ("name", "expected"), [("id", "not stored as"), ("frist", "'first'")]
)
def test_only_text_fields_can_be_declared(lite, name, expected):
    serve_shop(lite, {"customers": {"search": [name]}})

    with pytest.raises(ConfigurationError, match=expected), lite.context() as ctx:
        ctx.collections.customers.count()


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_manuals_index_is_used(site):
    manual = (Path(__file__).parents[3] / "docs/queries.md").read_text("utf-8")
    wire = serve_shop(open_shop(site, orders=5), {"customers": {"search": ["last"]}})
    wire.tools()
    sent = []

    with site.engine.begin() as connection:
        connection.exec_driver_sql(re.search("```sql\n(.*?)```", manual, re.DOTALL)[1])

    sa.event.listen(
        site.engine, "before_cursor_execute", lambda *e: sent.append(e[2:4])
    )
    assert wire.value("customers_count", {"search": "goncalves"}) == {"count": 1}
    sql, parameters = sent[-1]

    with site.engine.begin() as connection:
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        plan = connection.exec_driver_sql(f"EXPLAIN {sql}", parameters).scalars().all()

    assert "Bitmap Index Scan on customers_last_search" in "\n".join(plan)
