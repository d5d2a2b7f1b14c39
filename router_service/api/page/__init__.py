"""The live page. What the browser runs is in static/."""
