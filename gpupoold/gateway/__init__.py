"""An OpenAI-compatible proxy to the borrowers, which moves requests off those that drain.

Start at `server.py`. It checks a request's key (`auth`), parses the body (`protocols`), admits it
(`teams`) and hands it to `proxy`, which sends it wherever `routing` says. `service.py` wires them
together.
"""
