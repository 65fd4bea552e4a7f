# Bakes a recording's kernels into a serving image. The build needs no GPU.
# Run it from a checkout of tlpool, with app.tlrec beside pyproject.toml:
#
#   docker build -f configs/Dockerfile --build-arg BASE=your-serving-image -t your-serving-image:warm .
#
# BASE must be the image that the recording was made in, and have pip, nvcc and g++. Its user may be any.
ARG BASE

FROM ${BASE} AS builder
# The base's own user builds, since TileLang may be installed for that user alone. So all is under /tmp.
COPY pyproject.toml README.md app.tlrec /tmp/src/
COPY tlpool /tmp/src/tlpool
# --no-deps keeps the image's own TileLang and torch, and leaves out Ray.
RUN python3 -m pip install --no-cache-dir --target /tmp/tools --no-deps /tmp/src \
 && python3 -m pip install --no-cache-dir --target /tmp/tools cloudpickle msgspec psutil rich typer
RUN export PYTHONPATH="/tmp/tools${PYTHONPATH:+:$PYTHONPATH}" \
 && python3 -m tlpool warm /tmp/src/app.tlrec --cache-dir /tmp/opt/tilelang-cache \
 && python3 -m tlpool check /tmp/src/app.tlrec --cache-dir /tmp/opt/tilelang-cache

# The server needs only the cache, not tlpool. A copy between stages keeps the owner of what is inside
# the folder that it names, so the user can go on writing to the cache.
FROM ${BASE}
COPY --from=builder /tmp/opt/ /opt/
ENV TILELANG_CACHE_DIR=/opt/tilelang-cache
