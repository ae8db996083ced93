"""The blog's ordinary views, which know nothing of MCP."""

import re

from flask import Blueprint, abort, redirect, render_template, request
from flask_login import LoginManager, current_user, login_required, login_user
from sqlalchemy import extract, func, select
from werkzeug.security import check_password_hash

from .models import Post, User, db

blog = Blueprint("blog", __name__)
login = LoginManager()


@login.user_loader
def load_user(id):
    return db.session.get(User, int(id)) if id.isdecimal() else None


@login.request_loader
def load_user_by_token(request):
    credentials = request.authorization

    if credentials and credentials.token:
        return User.by_token(credentials.token)


@blog.get("/")
def index():
    published = select(Post.title).filter_by(status="published").order_by(Post.id)
    return {"posts": db.session.scalars(published).all()}


@blog.route("/login", methods=["GET", "POST"])
def log_in():
    if request.method != "POST":
        return render_template("login.html")

    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        abort(403)

    user = db.session.scalar(select(User).filter_by(name=request.form["name"]))

    if not (user and check_password_hash(user.password_hash, request.form["password"])):
        return render_template("login.html", failed=True), 400

    login_user(user)
    # Redirect only to a path on this site.
    target = request.args.get("next", "")
    return redirect(target if re.fullmatch(r"(/[\w-]+)+", target) else "/")


@blog.get("/reports/<int(min=1, max=9999):year>")
@login_required
def yearly_report(year):
    """Count the posts that you began in a year, by status."""
    counts = db.session.execute(
        select(Post.status, func.count())
        .filter_by(author_id=current_user.id)
        .where(extract("year", Post.created_at) == year)
        .group_by(Post.status)
    )
    return {"author": current_user.name, "year": year, "posts": dict(counts.all())}
