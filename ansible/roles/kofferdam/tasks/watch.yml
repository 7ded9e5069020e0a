# No task here fails one host alone, since the others would go on without it.
- name: Apply in mode {{ kofferdam_mode }}
  ansible.builtin.command:
    argv: >-
      {{ [kofferdam_ctl, 'apply'] + ['--audit'] * (kofferdam_mode == 'audit')
         + kofferdam_flags + kofferdam_consent }}
  register: kofferdam_applied
  changed_when: true
  failed_when: false

- name: Go on only if apply has worked on every host
  vars:
    trouble: "{{ ['apply failed: ' ~ kofferdam_applied.stderr] if kofferdam_applied.rc else [] }}"
  ansible.builtin.include_tasks: agree.yml

- name: Run the workload
  ansible.builtin.shell: "{{ kofferdam_workload }}"
  register: kofferdam_worked
  changed_when: true
  failed_when: false
  when: kofferdam_workload != ''

- name: Watch
  ansible.builtin.wait_for:
    timeout: "{{ kofferdam_watch_seconds }}"

- name: Read the outcome
  ansible.builtin.command:
    argv: ["{{ kofferdam_ctl }}", status, --json]
  register: kofferdam_status
  changed_when: false
  failed_when: kofferdam_status.stdout == ''

- name: List the doubtful accesses, which are allowed and stop nothing
  when: (kofferdam_status.stdout | from_json).counters.doubtful_sites | default(0) > 0
  block:
    - name: Read the events
      ansible.builtin.command:
        argv: ["{{ kofferdam_ctl }}", events]
      register: kofferdam_listed
      changed_when: false
      failed_when: false

    - name: Show the doubtful ones
      ansible.builtin.debug:
        msg: "{{ kofferdam_listed.stdout_lines | select('search', ': doubtful, allowed') | list }}"

- name: Go on only if every host is clean
  vars:
    now: "{{ kofferdam_status.stdout | from_json }}"
    count: "{{ now.counters.violations - kofferdam_before.counters.violations }}"
    trouble: >-
      {{ [count ~ ' violations in ' ~ kofferdam_mode ~ ' mode'] * (count | int != 0)
         + ['the mode is now ' ~ now.mode] * (now.mode != kofferdam_mode)
         + ['the workload failed'] * (kofferdam_worked.rc | default(0) != 0)
         + now.problems }}
  ansible.builtin.include_tasks: agree.yml
