- name: Read the running kernel's notes
  ansible.builtin.shell: uname -r && od -An -v -tx1 /sys/kernel/notes | tr -d ' \n'
  register: kofferdam_kernel
  changed_when: false
  check_mode: false

- name: Find the bundles with its build ID
  vars:
    # The kind and the owner of a build ID's note.
    note: 03000000474e5500
    listing: "{{ query('pipe', 'ls -d ' ~ (kofferdam_bundles | quote) ~ '/*/manifest.json') }}"
  ansible.builtin.set_fact:
    kofferdam_found: >-
      {%- set found = [] -%}
      {%- for path in listing[0].splitlines() -%}
        {%- set text = lookup('file', path, rstrip=false) -%}
        {%- set manifest = text | from_json -%}
        {%- if (note ~ manifest.kernel.build_id) in kofferdam_kernel.stdout_lines[1] -%}
          {{- found.append({
            'folder': path | dirname,
            'name': (text | hash('sha256'))[:16],
            'isolates': manifest.modules.values() | selectattr('isolated') | list != [],
            'is_outdated': 'reports_doubtful' not in manifest.policy,
            'policy': manifest.policy.identity}) or '' -}}
        {%- endif -%}
      {%- endfor -%}
      {{- found -}}

- name: Require exactly one bundle
  ansible.builtin.assert:
    that: kofferdam_found | length == 1
    quiet: true
    fail_msg: >-
      {{ kofferdam_bundles }} has {{ kofferdam_found | length }} bundles for
      {{ kofferdam_kernel.stdout_lines[0] }} as this host runs it, and must have one

- name: Take that bundle
  ansible.builtin.set_fact:
    kofferdam_bundle: "{{ kofferdam_found[0] }}"

- name: Warn of a bundle from an earlier release
  ansible.builtin.debug:
    msg: >-
      WARNING: an earlier release made {{ kofferdam_bundle.folder }}, and its gatekeeper can corrupt
      data or crash a healthy machine. Make it again with kofferdam retrofit.
  when: kofferdam_bundle.is_outdated | bool
