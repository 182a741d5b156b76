# Packs the tree that systemd/package has built.
%global __os_install_post %{nil}
%global _build_id_links none
%global module /usr/share/selinux/packages/execfs.cil

Name:           execfs
Version:        %{execfs_version}
Release:        1
Summary:        Let named users run root-owned plugins
License:        MIT OR Apache-2.0

%description
A FUSE filesystem that lets named users run root-owned plugins, and logs why
an exec failed.

%install
mkdir -p %{buildroot}
cp -a %{tree} %{buildroot}/usr
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
# After an upgrade, the new binary takes over each mount. A first install starts nothing.
if selinuxenabled 2>/dev/null; then
    semodule --priority=200 --install %{module} || :
fi
if [ -d /run/systemd/system ]; then
    # The new unit needs this script, and the running daemon may not have written it.
    [ "$1" = 1 ] || /usr/bin/execfs write-stop-post || :
    systemctl daemon-reload || :
    [ "$1" = 1 ] || systemctl try-restart 'execfs@*.service' || :
fi

%preun
# The .deb's script, whose argument is a word where rpm's is the number of versions left.
[ "$1" != 0 ] || set -- remove
%include %{prerm}

%postun
if [ "$1" = 0 ] && selinuxenabled 2>/dev/null; then
    semodule --priority=200 --remove execfs || :
fi
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%files
/usr/bin/execfs
/usr/lib/systemd/system/execfs*
%{module}
/usr/share/bash-completion/completions/execfs
/usr/share/fish/vendor_completions.d/execfs.fish
/usr/share/zsh/site-functions/_execfs
/usr/share/man/man1/execfs*
%dir /usr/share/doc/execfs
%license /usr/share/doc/execfs/LICENSE-*
%doc /usr/share/doc/execfs/README.md
%doc /usr/share/doc/execfs/CHANGELOG.md
%doc /usr/share/doc/execfs/docs
%doc /usr/share/doc/execfs/kubernetes
