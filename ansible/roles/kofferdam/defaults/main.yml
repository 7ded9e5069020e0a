# On the controller: a folder with a folder for each bundle, and where a failed host's events go.
kofferdam_bundles: "{{ lookup('env', 'PWD') }}/bundles"
kofferdam_events: "{{ lookup('env', 'PWD') }}/events"
# On each host.
kofferdam_folder: /opt/kofferdam
# Go on from audit mode to enforcing.
kofferdam_enforce: true
# Audit first. That suspends a host's checks and blocks, so for a host that enforces any, the
# rollout stops unless this is set: to true to suspend them, or to false to enforce at once.
kofferdam_audit: null
# Let the bundle take away checks and blocks that a host has.
kofferdam_allow_removal: false
kofferdam_gates_only: false
# Apply at each boot too.
kofferdam_install: false
# In each mode, this shell command runs, and then the host is watched for so long.
kofferdam_workload: ""
kofferdam_watch_seconds: 600
