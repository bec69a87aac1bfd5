# The serving install. docs/deploying.md says how to run it.
FROM python:3.14-slim AS build
ARG EXTRAS=cpu,server
COPY . /source
RUN python -m venv /opt/fobor && /opt/fobor/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.14-slim
COPY --from=build /opt/fobor /opt/fobor
RUN useradd --uid 10001 --create-home fobor
# With a number here, Kubernetes can tell that the user is not root.
USER 10001
WORKDIR /home/fobor
ENV PATH=/opt/fobor/bin:$PATH
EXPOSE 8000
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "from http.client import HTTPConnection as To; (to := To('127.0.0.1', 8000)).request('GET', '/health'); exit(to.getresponse().status != 200)"]
ENTRYPOINT ["fobor"]
CMD ["serve", "/bundle", "--host", "0.0.0.0"]
