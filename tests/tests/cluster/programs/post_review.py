"""Usage: post_review.py URL JSON. Posts JSON to URL, and prints the response body."""

import ssl
import sys
import urllib.error
import urllib.request

context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname = False
context.verify_mode = ssl.CERT_NONE
try:
    response = urllib.request.urlopen(sys.argv[1], sys.argv[2].encode(), context=context)
except urllib.error.HTTPError as error:
    response = error
print(response.read().decode())
