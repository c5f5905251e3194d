imagePullPolicy: Never # `kind load image-archive` puts it on the nodes
flags:
  routing: direct # the nodes share one network, so pods need no room for a tunnel
