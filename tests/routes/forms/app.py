"""A blog whose writes are WTForms views, as in most Flask tutorials."""

import datetime as dt
from decimal import Decimal

import wtforms as w
from flask import abort, flash, redirect, render_template_string, request
from flask_wtf import CSRFProtect, FlaskForm
from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column
from wtforms import validators as v

from tests.support.apps import create_all, make_app
from tests.support.wire import Wire

PAGE = "<form method=post>{% for field in form %}{{ field }}{% endfor %}</form>"


def page(form):
    return render_template_string(PAGE, form=form)


class PostForm(FlaskForm):
    title = w.StringField("Title", [v.DataRequired(), v.Length(max=20)])
    body = w.TextAreaField("Your text")
    public = w.BooleanField()
    price = w.DecimalField(validators=[v.Optional()])
    due = w.DateField(format="%d/%m/%Y", validators=[v.Optional()])
    author = w.SelectField(coerce=int)
    tags = w.SelectMultipleField(choices=["a", "b", "c"])
    version = w.HiddenField()
    submit = w.SubmitField("Save")


class Blog:
    def __init__(self, url, **config):
        self.app, self.mcp = app, mcp = make_app(
            database=url, MCP_ROUTES=["edit"], **config
        )
        self.db = db = app.db
        CSRFProtect(app)
        self.wire = Wire(app, "ann")
        self.methods = []
        #: Functions that run at the start of the view, and may return its response.
        self.on = {}

        class Post(db.Model):
            __tablename__ = "form_posts"
            id: Mapped[int] = mapped_column(primary_key=True)
            title = mapped_column(db.String(50), default="Secret plan")
            body = mapped_column(db.Text, default="One\ntwo")
            public: Mapped[bool] = mapped_column(default=True)
            price = mapped_column(db.Numeric(10, 4), default=Decimal("1.2345"))
            due = mapped_column(db.Date, default=dt.date(2025, 3, 1))
            author: Mapped[int] = mapped_column(default=2)
            tags = mapped_column(JSON, default=["a", "c"])
            version = mapped_column(db.String(5), default="7")
            views: Mapped[int] = mapped_column(default=0)

        self.Post = Post

        @app.route("/posts/<int:id>", methods=["GET", "POST"])
        def edit(id):
            self.methods.append(request.method)
            post = db.session.get(Post, id) or abort(404)

            if early := self.on.get(request.method, lambda post: None)(post):
                return early

            form = PostForm(obj=post)
            form.author.choices = ["1", "2"]

            if form.submit.data and form.validate_on_submit():
                form.populate_obj(post)
                db.session.commit()
                flash("Saved.")
                return redirect("/posts")

            return page(form)

        self.expose = lambda **options: mcp.expose_endpoint(
            "edit", access=True, method="POST", form=PostForm, **options
        )

        create_all(app, Post(id=1))

    def row(self):
        with self.app.app_context():
            post = self.db.session.get(self.Post, 1)
            return {key: getattr(post, key) for key in self.Post.__table__.c.keys()}
