#!/usr/bin/env python3
"""An HTTP server that responds with the output of a child interpreter, which runs `date`."""

import socketserver
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

CHILD_SCRIPT = "import os; os.system('date --utc --date=@0 +%Y')"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = subprocess.check_output([sys.executable, "-c", CHILD_SCRIPT])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


socketserver.TCPServer(("", 8000), Handler).serve_forever()
