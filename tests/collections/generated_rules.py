"""Random row rules on the blog, each with its meaning in plain Python.

A generator returns the rule's result and a function of a row. That function returns
``True``, ``False``, or ``None`` for SQL's unknown.
"""

import operator
from types import SimpleNamespace

import sqlalchemy as sa

from .blog import Base, Post, Tag, User, post_tags

MODELS = {"posts": Post, "users": User, "tags": Tag}
WORDS = ["alpha", "beta", "gamma", "delta"]
NUMBERS = [0, 1, 2, 3, 4, 6]
COLUMNS = {
    "posts": {"id": NUMBERS, "views": NUMBERS, "parent_id": NUMBERS, "body": WORDS},
    "users": {"id": NUMBERS, "email": WORDS, "password": WORDS},
    "tags": {"id": NUMBERS, "label": WORDS},
}
TO_ONE = {"posts": {"author": "users", "parent": "posts"}, "users": {}, "tags": {}}
TO_MANY = {
    "posts": {"replies": "posts", "tags": "tags"},
    "users": {"posts": "posts"},
    "tags": {"posts": "posts"},
}
COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}


def load_world(site):
    """Return each table's rows by key, as plain objects that refer to each other."""
    world = {
        name: {
            row[0]: SimpleNamespace(**dict(zip(table.c.keys(), row, strict=True)))
            for row in site.sql(table.select().order_by(table.c.id))
        }
        for name, table in Base.metadata.tables.items()
        if name in MODELS
    }
    posts, links = world["posts"], site.sql(post_tags.select())

    for post in posts.values():
        post.author = world["users"][post.author_id]
        post.parent = posts.get(post.parent_id)
        post.replies = [each for each in posts.values() if each.parent_id == post.id]
        post.tags = [world["tags"][tag] for owner, tag in links if owner == post.id]

    for user in world["users"].values():
        user.posts = [post for post in posts.values() if post.author_id == user.id]

    for tag in world["tags"].values():
        tag.posts = [posts[owner] for owner, each in links if each == tag.id]

    return world


def negation(value):
    return None if value is None else not value


def disjunction(values):
    values = list(values)
    return True if True in values else None if None in values else False


def conjunction(values):
    return negation(disjunction(map(negation, values)))


def compare(name, stored, value):
    return None if None in (stored, value) else COMPARISONS[name](stored, value)


def one_of(stored, values):
    return disjunction(compare("eq", stored, value) for value in values)


def random_filter(rng, name, depth=0, missing=True):
    """Return a filter and its meaning. With ``missing``, it may hold ``None``."""
    choice = rng.random() if depth < 3 else 1

    if missing and depth and rng.random() < 0.05:
        return None, lambda row: None

    if choice < 0.35:
        key = rng.choice(["AND", "OR", "OR", "NOT"])
        size = rng.choice([0, 2, 2, 2, 2, 3] if key == "OR" else [1, 2])
        members = [random_filter(rng, name, depth + 1, missing) for _ in range(size)]
        join = conjunction if key == "AND" else disjunction

        def joined(row):
            value = join(meaning(row) for _, meaning in members)
            return negation(value) if key == "NOT" else value

        return {key: [filter for filter, _ in members]}, joined

    path = []

    while TO_ONE[name] and len(path) < 2 and rng.random() < 0.3:
        step, name = rng.choice(list(TO_ONE[name].items()))
        path.append(step)

    if choice < 0.65:
        key, tests, at_end = _quantifier(rng, name, depth, missing)
    else:
        key, tests, at_end = _column_test(rng, name, missing)

    def through_path(row):
        for step in path:
            row = getattr(row, step, None)

        return at_end(row)

    return {".".join([*path, key]): tests}, through_path


def _column_test(rng, name, missing):
    column, values = rng.choice(list(COLUMNS[name].items()))
    how = rng.choice([*COMPARISONS, "in", "notIn", "isNull", "isNotNull", "contains"])
    value = rng.choice(values)

    if how in ("in", "notIn"):
        value = rng.sample([*values, *[None] * missing], rng.randrange(4))
    elif how in ("isNull", "isNotNull"):
        value = rng.random() < 0.5
    elif how == "contains" and values is WORDS:
        value = rng.choice(["TA", "l", *[""] * missing])
    elif how == "contains":
        how = "ne"

    if missing and rng.random() < 0.1:
        value = None

    def meaning(row):
        stored = getattr(row, column, None)

        if value is None or value == "":
            return None

        if how in ("in", "notIn"):
            found = one_of(stored, value)
            return found if how == "in" else negation(found)

        if how in ("isNull", "isNotNull"):
            return (stored is None) == (value == (how == "isNull"))

        if how == "contains":
            return None if stored is None else value.lower() in stored

        return compare(how, stored, value)

    return column, {how: value}, meaning


def _quantifier(rng, name, depth, missing):
    relation, far = rng.choice(list(TO_MANY[name].items()))
    how = rng.choice(["some", "none", "every"])
    filter, inner = random_filter(rng, far, depth + 1, missing=False)
    without_rows = False

    if how != "every" and rng.random() < 0.2:
        filter, inner = {}, lambda row: True
    elif missing and rng.random() < 0.25:
        key, join = rng.choice([("AND", conjunction), ("OR", disjunction)])
        filter = {key: [{"id": None}, {"id": {"gt": 2}}]}

        def inner(row):
            return join([None, row.id > 2])

        # Where no related row could settle it, having none doesn't either.
        without_rows = None if (key == "AND") == (how == "every") else False

    def meaning(row):
        if row is None:
            return None

        answers = [inner(each) for each in getattr(row, relation)]
        answers = map(negation, answers) if how == "every" else answers
        found = disjunction([without_rows, *answers])
        return found if how == "some" else negation(found)

    return relation, {how: filter}, meaning


def random_condition(rng, name, depth=0, outer=()):
    """Return a SQL condition and its meaning. ``outer`` names the enclosing tables."""
    model, choice = MODELS[name], rng.random() if depth < 3 else 1

    if choice < 0.4:
        (left, first), (right, second) = (
            random_condition(rng, name, depth + 1, outer) for _ in range(2)
        )
        return rng.choice(
            [
                (left & right, lambda row: conjunction([first(row), second(row)])),
                (left | right, lambda row: disjunction([first(row), second(row)])),
                (~left, lambda row: negation(first(row))),
            ]
        )

    relations = [
        (relation, far)
        for relation, far in (TO_ONE[name] | TO_MANY[name]).items()
        if far not in outer
    ]

    if choice < 0.65 and relations:
        relation, far = rng.choice(relations)
        # SQLAlchemy aliases a table that is joined to itself, and only one level deep.
        condition, inner = random_condition(
            rng, far, 3 if far == name else depth + 1, (*outer, name)
        )
        attribute = getattr(model, relation)

        if relation in TO_MANY[name]:
            return attribute.any(condition), lambda row: any(
                map(inner, getattr(row, relation))
            )

        return attribute.has(condition), lambda row: bool(
            (related := getattr(row, relation)) and inner(related)
        )

    column, values = rng.choice(list(COLUMNS[name].items()))
    attribute, value = getattr(model, column), rng.choice(values)
    how, several = rng.choice(list(COMPARISONS)), rng.sample(values, rng.randrange(3))
    stored = operator.attrgetter(column)
    leaves = [
        (
            COMPARISONS[how](attribute, value),
            lambda row: compare(how, stored(row), value),
        ),
        (attribute.in_(several), lambda row: one_of(stored(row), several)),
        (attribute.is_(None), lambda row: stored(row) is None),
    ]

    if not outer:
        text = sa.text(f"{name}.id = 2 OR {name}.id = 4")
        leaves.append(((model.id > 2) & text, lambda row: row.id == 4))

    return rng.choice(leaves)
