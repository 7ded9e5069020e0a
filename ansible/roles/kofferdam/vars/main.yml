kofferdam_copy: "{{ kofferdam_folder }}/{{ kofferdam_bundle.name }}"
kofferdam_ctl: "{{ kofferdam_copy }}/kofferdam-ctl"
kofferdam_flags: "{{ ['--gates-only'] if kofferdam_gates_only | bool else [] }}"
kofferdam_modes: "{{ ['audit', 'enforce'] if kofferdam_enforce | bool else ['audit'] }}"
