- name: Tell the other hosts
  ansible.builtin.set_fact:
    kofferdam_trouble: "{{ trouble }}"

- name: Require that none has trouble
  vars:
    found: >-
      {%- for name in kofferdam_batch -%}
        {%- if name not in ansible_play_batch %}{{ name }} is lost. {% endif -%}
        {%- for line in hostvars[name].kofferdam_trouble | default([]) -%}
          {{ name }}: {{ line }}. {% endfor -%}
      {%- endfor -%}
  ansible.builtin.assert:
    that: found | trim == ''
    quiet: true
    fail_msg: "{{ found }}"
