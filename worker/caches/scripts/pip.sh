#!/bin/sh
# Fills $CACHE with a wheel of everything that $MANIFEST in $PROJECT needs. Source packages are built here, once.
set -eu
mv "$PROJECT" /tmp/project
cd /tmp/project

requirements=$MANIFEST
if [ "$MANIFEST" = pyproject.toml ]; then
	requirements=/tmp/requirements.txt
	python3 - >"$requirements" <<'END'
import tomllib
with open("pyproject.toml", "rb") as file:
    config = tomllib.load(file)
project = config.get("project", {})
lists = [project.get("dependencies", []), config.get("build-system", {}).get("requires", [])]
lists += [*project.get("optional-dependencies", {}).values(), *config.get("dependency-groups", {}).values()]
# An extra may name the project's other extras, which are all taken anyway.
own_extras = project.get("name", "") + "["
print(*(r for items in lists for r in items if isinstance(r, str) and not r.startswith(own_extras)), sep="\n")
END
fi
python3 -m pip wheel --no-cache-dir --disable-pip-version-check --progress-bar off --retries 1 \
	--wheel-dir "$CACHE" --requirement "$requirements"
