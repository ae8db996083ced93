"""Show a person a change before it is made. Imported only by an app with ``confirm``.

- ``service``: ``Approvals``, which is all that the server knows of this.
- ``gate``: asks by a form or a link, and lets an approved call through once.
- ``change``: what a person is shown, and its text for a client's form.
- ``preview``: finds what a collection's writes would change, without making them.
- ``rows``: stores an approval, and every change of its status.
- ``page``: where a logged-in person decides, and who may.
"""
