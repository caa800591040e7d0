#!/usr/bin/env bash
# An agent's loop with curl: sees a test fail, mends it in the kept workspace, sees it pass, and fetches a plot.
# It needs jq, SANDPIT_URL and SANDPIT_TOKEN.
set -euo pipefail
api() { curl --silent --show-error --fail-with-body -H "Authorization: Bearer $SANDPIT_TOKEN" "$SANDPIT_URL$1" "${@:2}"; }
run() { api '/v1/jobs?wait=true' --data-binary @-; }

first=$(run <<'JOB'
{"language": "python", "command": "python3 -m pytest -q", "keep_workspace": true, "limits": {"timeout_s": 120},
 "files": [{"path": "shapes.py", "content": "def area(side):\n    return side * 2\n"},
           {"path": "test_shapes.py", "content": "from shapes import area\n\ndef test_area():\n    assert area(3) == 9\n"}]}
JOB
)
jq -r .status <<<"$first"                       # failed
jq -r .stdout <<<"$first" | grep 'assert 6 == 9'

second=$(run <<JOB
{"language": "python", "from": $(jq .id <<<"$first"), "artifacts": ["*.png"], "limits": {"timeout_s": 120},
 "files": [{"path": "shapes.py", "content": "def area(side):\n    return side ** 2\n"},
           {"path": "plot.py", "content": "import matplotlib.pyplot as p, shapes\np.plot([shapes.area(n) for n in range(9)])\np.savefig('area.png')\n"}],
 "steps": [{"command": "python3 -m pytest -q"}, {"command": "python3 plot.py"}]}
JOB
)
jq -r .status <<<"$second"                      # succeeded

api "/v1/jobs/$(jq -r .id <<<"$second")/artifacts/area.png" --output area.png
api "/v1/jobs/$(jq -r .id <<<"$first")/workspace" -X DELETE --output /dev/null
