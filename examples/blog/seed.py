"""Two users and their posts, to start from."""

import json
import secrets
from datetime import datetime
from pathlib import Path

from werkzeug.security import generate_password_hash

from .models import Format, Post, User, db, digest

POSTS = [
    ("ann", "Counting swifts", "published"),
    ("ann", "Notes on a heron", "draft"),
    ("bob", "A year of moths", "published"),
    ("bob", "Slugs: a defence", "draft"),
]
FORMATS = [
    ("how_to", "A step-by-step guide.", "Write a guide in five numbered steps."),
    ("sighting", "A short field report.", "Report what was seen, where and when."),
]


def seed(app):
    """Create and fill the database on the first run. Return each user's API token."""
    saved = Path(app.instance_path, "tokens.json")

    with app.app_context():
        if not (saved.exists() and password_file(app).exists()):
            tokens = {
                name: f"blog_{secrets.token_urlsafe()}" for name in ("ann", "bob")
            }
            password = secrets.token_hex(6)
            db.drop_all()
            db.create_all()
            db.session.add_all(_rows(tokens, generate_password_hash(password)))
            db.session.commit()
            password_file(app).write_text(password)
            saved.write_text(json.dumps(tokens))

    # The extension's tables may be from an earlier release.
    app.test_cli_runner().invoke(args=["mcp", "init-db"], catch_exceptions=False)
    return json.loads(saved.read_text())


def password_file(app):
    """Return the file that holds both users' password."""
    return Path(app.instance_path, "password")


def _rows(tokens, password_hash):
    users = {
        name: User(
            id=id,
            name=name,
            is_editor=id == 1,
            password_hash=password_hash,
            token_digest=digest(token),
        )
        for id, (name, token) in enumerate(tokens.items(), 1)
    }

    for id, (name, title, status) in enumerate(POSTS, 1):
        began = datetime(2025, 6, id)
        yield Post(
            id=id, title=title, status=status, created_at=began, author=users[name]
        )

    for name, description, instructions in FORMATS:
        yield Format(name=name, description=description, instructions=instructions)
