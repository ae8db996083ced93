"""Route tools that post an HTML form, as its user would.

- ``submit``: gets the form's page, fills the form in and posts it.
- ``pages``: reads a page's forms, and has the rules for filling in any of them.
- ``wtforms``: fills in a WTForms form, and keeps its exact values.
- ``wtforms_fields``: describes a WTForms class as a tool's arguments.

The last two are imported only by an app that uses a WTForms class.
"""
