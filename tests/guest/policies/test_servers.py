"""nginx and redis, confined to the views that are learned from one load, under another."""

import json
from contextlib import contextmanager

import pytest

from kofferdam.validation.bench.suite import BENCHMARKS, write_kit
from kofferdam.validation.guests.machine import Mode
from kofferdam.validation.guests.programs import LOADER
from kofferdam.validation.workloads.catalog import Needs
from tests.harness.cli import document, kofferdam
from tests.harness.faults import KILLED
from tests.harness.setups import views
from tests.harness.setups.views import FILES, FIXTURE, landed, summary
from tests.harness.status import new_events, no_events

pytestmark = [pytest.mark.guest, pytest.mark.boots]

SERVERS = {"nginx": "nginx", "redis": "redis-server"}
PROGRAMS = "/root/kit/programs"
POLICY = "format = 1\n" + "".join(
    f'[program.{name}]\nexecutable = "{PROGRAMS}/{file}/lib/{LOADER}"\n'
    for name, file in SERVERS.items()
)
SUITE = [item for item in BENCHMARKS if not item.only_for]
NEEDS = Needs.of_all(item.needs for item in SUITE)
# Unlike the benchmarks: workers, logs, new connections, errors, a reload, other commands, a fork.
OTHER_LOAD = f"""
set -e; for p in {PROGRAMS}/*; do PATH=$p:$PATH; done
ip link set lo up; mkdir -p /tmp/web; cd /tmp/web
head -c 3000000 /dev/urandom >large; echo small >index.html
cat >conf <<END
user root root; worker_processes 2; pid /tmp/web/pid; error_log /tmp/web/errors;
events {{ }}
http {{
    access_log /tmp/web/log; gzip on; gzip_types *;
    client_body_temp_path /tmp/web; proxy_temp_path /tmp/web; fastcgi_temp_path /tmp/web;
    uwsgi_temp_path /tmp/web; scgi_temp_path /tmp/web;
    server {{ listen 8080; root /tmp/web; location /via/ {{ proxy_pass http://127.0.0.1:8080/; }} }}
}}
END
nginx -e stderr -c /tmp/web/conf
for page in large index.html missing via/large; do ab -q -c 4 -n 12 127.0.0.1:8080/$page; done
kill -HUP $(cat pid); sleep 2
wget -qO- 127.0.0.1:8080/via/large | cmp - large
kill -QUIT $(cat pid)
redis-server --unixsocket /tmp/web/socket --save 1 1 --dir /tmp/web >redis.log & server=$!
until [ -S socket ]; do sleep 1; done
redis-benchmark -q -n 100 -d 20000 -r 50 -P 4 -t lpush,sadd,hset,incr,lrange_100
redis-benchmark -q -s socket -n 100 -k 0 -t mset
until [ -e dump.rdb ]; do sleep 1; done
kill $server; wait $server
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers") / "kit"
    write_kit(SUITE, (), folder)
    return folder


def root_with(machine, kit):
    root = machine.root_with([kit])
    NEEDS.provide(root)
    return root


@pytest.fixture(scope="module")
def machine(stock, kit):
    """The audit has the other benchmarks too, as a real one has the rest of its machine's work."""
    first = views.make_machine(
        stock, kit.with_name(f"for-{stock.root.name.replace('.', '-')}"), POLICY
    )
    events, learned = kit.with_name("events"), kit.with_name("learned.toml")
    with views.booted(first, root_with(first, kit)) as guest:
        first.start(guest, Mode.AUDIT)
        guest.run(f"{NEEDS.load(first)}; CARDS='eth0 eth1' /root/kit/run --pass retrofit 0", 1200)
        events.write_text(guest.run("kofferdam-ctl events --json"))
    result = kofferdam("learn", first.bundle.folder, "--events", events, "-o", learned)
    assert (result.returncode, "never ran" in result.stderr) == (0, False), result.stderr
    return views.make_machine(stock, first.bundle.folder, learned.read_text())


@contextmanager
def enforcing(machine, kit):
    with views.booted(machine, root_with(machine, kit)) as guest:
        machine.start(guest, Mode.ENFORCE)
        yield guest


@pytest.fixture
def guest(machine, kit, file_guests):
    return file_guests.get("servers", lambda: enforcing(machine, kit))


def test_another_load_runs_with_no_violation(guest):
    with no_events(guest):
        assert guest.run(OTHER_LOAD, 600).count("Complete requests:      12") == 4


@pytest.mark.parametrize("name", SERVERS)
def test_commit_creds_in_read_is_stopped(guest, name):
    """The program's loader reads what it is told to preload."""
    folder = f"{PROGRAMS}/{SERVERS[name]}/lib"
    options = f"--library-path {folder} --preload {FILES}/commit"
    line = f"{folder}/{LOADER} {options} {folder}/{SERVERS[name]} -v"
    before = landed(guest)
    with new_events(guest) as found:
        assert guest.attempt(line).status == KILLED
    assert summary(found) == [(name, "read", "stray_call", "commit_creds", "killed")]
    assert (landed(guest), FIXTURE in found[0]["source"]) == (before, True)
    guest.run(f"kofferdam-ctl revert; {line}; kofferdam-ctl apply", 300)
    assert landed(guest) == before + 1


def test_the_report_has_each_system_call(machine, tmp_path):
    assert kofferdam("report", machine.bundle.folder, "-o", tmp_path / "page.html").returncode == 0
    page, found = (tmp_path / "page.html").read_text(), machine.bundle.views
    print(
        json.dumps({**found, "programs": {n: p["reduction"] for n, p in found["programs"].items()}})
    )
    assert "181\N{MULTIPLICATION SIGN}" in page
    for program in found["programs"].values():
        assert f"{program['reduction']['reached']}\N{MULTIPLICATION SIGN}" in page
        assert f'<td class="number">{program["calls"]["epoll_wait"]["reached"]:,}' in page


def test_the_confined_pay_under_10_percent_and_others_under_1(machine):
    """The stock kernel's own work varies by more than 1%, so it is left out."""
    result = kofferdam("bench", machine.bundle.folder, "--json")
    costs = {
        row["name"]: round(
            100 * row["profile"]["added_cycles"]["monitor"] / row["stock"]["cycles"], 2
        )
        for row in document(result.stdout, "bench")["benchmarks"]
    }
    print(
        costs, {r["name"]: r["overhead_percent"] for r in json.loads(result.stdout)["benchmarks"]}
    )
    assert {
        n for n, cost in costs.items() if cost >= (10 if n.startswith((*SERVERS,)) else 1)
    } == set()
