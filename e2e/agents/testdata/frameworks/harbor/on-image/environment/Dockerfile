FROM 127.0.0.1:5001/debian
ENV PATH=/opt/greeter/bin:$PATH
RUN mkdir -p /opt/greeter/bin && printf '#!/bin/sh\necho "hello from $PLACE"\n' >/opt/greeter/bin/greet && chmod +x /opt/greeter/bin/greet
RUN greet
WORKDIR /task
