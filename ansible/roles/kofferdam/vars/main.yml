kofferdam_copy: "{{ kofferdam_folder }}/{{ kofferdam_bundle.name }}"
kofferdam_ctl: "{{ kofferdam_copy }}/kofferdam-ctl"
kofferdam_flags: "{{ ['--gates-only'] if kofferdam_gates_only | bool else [] }}"
# An outdated bundle's kofferdam-ctl has no such option.
kofferdam_removal: "{{ [] if kofferdam_bundle.is_outdated | bool else ['--allow-removal'] }}"
kofferdam_consent: "{{ kofferdam_removal if kofferdam_allow_removal | bool else [] }}"
kofferdam_audits: "{{ kofferdam_audit is none or kofferdam_audit | bool }}"
kofferdam_modes: >-
  {{ ['audit'] * (kofferdam_audits | bool) + ['enforce'] if kofferdam_enforce | bool else ['audit'] }}
