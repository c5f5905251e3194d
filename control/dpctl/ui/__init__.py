"""The service map as a web page. static/ holds the page, and static/vendor/ the libraries that draw it."""
