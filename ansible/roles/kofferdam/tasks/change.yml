- name: Read what is in force
  ansible.builtin.command:
    argv: ["{{ kofferdam_ctl }}", status, --json]
  register: kofferdam_status
  changed_when: false
  failed_when: kofferdam_status.stdout == ''

- name: Remember what is in force
  ansible.builtin.set_fact:
    kofferdam_before: "{{ kofferdam_status.stdout | from_json }}"
    kofferdam_batch: "{{ ansible_play_batch }}"

- name: Go through the modes
  vars:
    is_on: "{{ kofferdam_before.mode != 'off' }}"
    is_done: >-
      {{ kofferdam_before.mode in ['enforce', kofferdam_modes[-1]]
         and kofferdam_before.policy == kofferdam_bundle.policy
         and (kofferdam_before.gates_only == kofferdam_gates_only | bool
              or not kofferdam_bundle.isolates)
         and not kofferdam_before.problems }}
  when: not is_done | bool
  block:
    - name: Find the bundle to go back to
      ansible.builtin.shell: >-
        for folder in {{ kofferdam_folder | quote }}/* /usr/lib/kofferdam/*; do
        grep -qsF {{ kofferdam_before.policy | quote }} "$folder/manifest.json"
        && realpath "$folder" && exit; done;
        echo 'the bundle in force was applied from elsewhere; revert it first' >&2; exit 1
      register: kofferdam_former
      changed_when: false
      when: is_on | bool

    - name: Check that the bundle fits
      ansible.builtin.command:
        argv: "{{ [kofferdam_ctl, 'check'] + kofferdam_flags + kofferdam_consent }}"
      changed_when: false

    - name: Require a choice before an audit suspends checks and blocks
      ansible.builtin.assert:
        that: >-
          kofferdam_before.mode != 'enforce' or kofferdam_before.rules | length == 0
          or kofferdam_audit is not none or not kofferdam_enforce | bool
        quiet: true
        fail_msg: >-
          This host enforces checks or blocks, and an audit would suspend them. Set kofferdam_audit
          to false to enforce the new bundle at once, or to true to audit it first all the same.

    - name: Try the bundle
      block:
        - name: Apply and watch
          ansible.builtin.include_tasks: watch.yml
          loop: "{{ kofferdam_modes }}"
          loop_control:
            loop_var: kofferdam_mode
      rescue:
        - name: Go back
          ansible.builtin.include_tasks: undo.yml

- name: Link the bundle as the current one
  ansible.builtin.file:
    path: "{{ kofferdam_folder }}/current"
    src: "{{ kofferdam_bundle.name }}"
    state: link

- name: Install the bundle for each boot
  vars:
    flags: "{{ ([] if kofferdam_enforce | bool else ['--audit']) + kofferdam_flags }}"
  ansible.builtin.shell: |
    stamp=/usr/lib/kofferdam/$(uname -r)/.ansible wanted={{ ([kofferdam_bundle.name] + flags) | join | quote }}
    marks=$(ls /etc/kofferdam-booting /sys/firmware/efi/efivars/KofferdamBooting-* 2>/dev/null)
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && [ -z "$marks" ] && exit
    {{ kofferdam_ctl | quote }} install {{ (flags + kofferdam_consent) | join(' ') }} && echo "$wanted" >"$stamp"
  register: kofferdam_installed
  changed_when: kofferdam_installed.stdout != ''
  when: kofferdam_install | bool
