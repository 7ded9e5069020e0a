- name: Read the events
  ansible.builtin.command:
    argv: ["{{ kofferdam_ctl }}", events, --json]
  register: kofferdam_seen
  changed_when: false
  failed_when: false

- name: Put back what was in force
  vars:
    again: >-
      {{ [kofferdam_former.stdout | default('') ~ '/kofferdam-ctl', 'apply'] + kofferdam_removal
         + ['--audit'] * (kofferdam_before.mode == 'audit')
         + ['--software'] * (kofferdam_before.software | default(false))
         + ['--gates-only'] * kofferdam_before.gates_only }}
  ansible.builtin.command:
    argv: "{{ [kofferdam_ctl, 'revert'] if kofferdam_before.mode == 'off' else again }}"
  changed_when: true

- name: Save the events on the controller
  delegate_to: localhost
  become: false
  vars:
    ansible_python_interpreter: "{{ ansible_playbook_python }}"
  ansible.builtin.shell:
    cmd: >-
      mkdir -p {{ kofferdam_events | quote }} &&
      cat >{{ (kofferdam_events ~ '/' ~ inventory_hostname ~ '.jsonl') | quote }}
    stdin: "{{ kofferdam_seen.stdout_lines | join('\n') }}"
  changed_when: true

- name: Stop the rollout
  ansible.builtin.fail:
    msg: >-
      This host is back in mode {{ kofferdam_before.mode }}, for the reason above. Its events are
      in {{ kofferdam_events }}, where kofferdam learn --events can read them.
