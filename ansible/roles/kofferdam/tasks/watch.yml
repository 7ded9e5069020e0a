- name: Apply in mode {{ kofferdam_mode }}
  ansible.builtin.command:
    argv: "{{ [kofferdam_ctl, 'apply'] + ['--audit'] * (kofferdam_mode == 'audit') + kofferdam_flags }}"
  changed_when: true

- name: Run the workload
  ansible.builtin.shell: "{{ kofferdam_workload }}"
  changed_when: true
  when: kofferdam_workload != ''

- name: Watch
  ansible.builtin.pause:
    seconds: "{{ kofferdam_watch_seconds }}"

- name: Read the outcome
  ansible.builtin.command:
    argv: ["{{ kofferdam_ctl }}", status, --json]
  register: kofferdam_status
  changed_when: false

- name: Require a clean one
  vars:
    now: "{{ kofferdam_status.stdout | from_json }}"
    count: "{{ now.counters.violations - kofferdam_before.counters.violations }}"
  ansible.builtin.assert:
    that: [count | int == 0, not now.problems, now.mode == kofferdam_mode]
    quiet: true
    fail_msg: >-
      {{ count }} violations in {{ kofferdam_mode }} mode; the mode is now {{ now.mode }},
      and the problems are {{ now.problems }}
