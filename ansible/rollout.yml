# Audit and then enforce, on a few hosts first. The first failure stops the whole rollout.
- name: See that each host has a bundle
  hosts: "{{ kofferdam_hosts | default('all') }}"
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Choose
      ansible.builtin.import_role:
        name: kofferdam
        tasks_from: choose

- name: Roll the bundles out
  hosts: "{{ kofferdam_hosts | default('all') }}"
  serial: "{{ kofferdam_batches | default([1, '10%', '100%']) }}"
  gather_facts: false
  become: true
  any_errors_fatal: true
  max_fail_percentage: 0
  roles:
    - kofferdam
