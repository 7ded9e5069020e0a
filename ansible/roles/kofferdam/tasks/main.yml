- name: Choose the bundle
  ansible.builtin.include_tasks: choose.yml
  when: kofferdam_bundle is not defined

- name: Look for the bundle on the host
  ansible.builtin.stat:
    path: "{{ kofferdam_copy }}/.whole"
  register: kofferdam_copied

- name: Copy the bundle
  when: not kofferdam_copied.stat.exists
  block:
    - name: Copy its files
      ansible.builtin.copy:
        src: "{{ kofferdam_bundle.folder }}/"
        dest: "{{ kofferdam_copy }}"
        mode: "0755"
        directory_mode: "0755"

    - name: Mark the copy as complete
      ansible.builtin.file:
        path: "{{ kofferdam_copy }}/.whole"
        state: touch
        mode: "0644"

- name: Put the bundle in force
  ansible.builtin.include_tasks: change.yml
  when: not ansible_check_mode
