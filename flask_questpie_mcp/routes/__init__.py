"""Tools that call the app's own views, through a request inside the process.

- ``declare``: checks the options of ``mcp.expose``.
- ``urls``: finds the view's URL rule, and builds its path.
- ``tools``: builds each released route into a tool, and runs it.
- ``arguments``: merges the path, query and body into one object, and splits them again.
- ``frameworks``: reads the schemas that a view declares to an API framework.
- ``dispatch``: sends the request.
- ``forms``: gets a form's page first, and fills the form in.
- ``responses``: converts the response to a result or an error.
"""
