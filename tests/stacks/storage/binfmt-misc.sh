# A module that links its entries into an object of the core's, init_binfmt_misc.
registry=/proc/sys/fs/binfmt_misc
mount -t binfmt_misc none $registry
echo :memo:E::memo::/bin/cat: >$registry/register
echo 'the interpreter ran' >/tmp/short.memo
chmod +x /tmp/short.memo
/tmp/short.memo
echo -1 >$registry/memo
ls $registry
