# One description for the .deb and the .rpm. nfpm runs in the folder that deploy/dist has filled.
name: certrotor
arch: ${ARCH}
version: ${VERSION}
release: 1
section: admin
maintainer: ${MAINTAINER}
license: Apache-2.0
description: |
  keeps a host's certificates valid through the Kubernetes CSR API
  The agent gets a node's client and serving certificates, rotates them before
  they expire, and hands them to a kubelet or another program. The same binary
  approves requests and carries CA bundles.
umask: 0o022
contents:
- {src: certrotor, dst: /usr/bin/certrotor}
- {src: deploy/systemd/certrotor.service, dst: /lib/systemd/system/certrotor.service, packager: deb}
- {src: deploy/systemd/certrotor.service, dst: /usr/lib/systemd/system/certrotor.service, packager: rpm}
- {src: deploy/systemd/certrotor.sysusers, dst: /usr/lib/sysusers.d/certrotor.conf}
- {src: deploy/systemd/kubelet.conf, dst: /usr/share/certrotor/kubelet.conf}
- {dst: /usr/share/certrotor, type: dir}
- {dst: /etc/certrotor, type: dir}
- {src: deploy/systemd/config.yaml, dst: /etc/certrotor/config.yaml, type: config|noreplace}
- {src: deploy/systemd/certrotor.default, dst: /etc/default/certrotor, type: config|noreplace}
- {src: certrotor.1.gz, dst: /usr/share/man/man1/certrotor.1.gz}
- {dst: /usr/share/doc/certrotor, type: dir}
- {src: changelog.gz, dst: /usr/share/doc/certrotor/changelog.Debian.gz, packager: deb}
- {src: changelog.gz, dst: /usr/share/doc/certrotor/changelog.gz, packager: rpm}
- {src: THIRD-PARTY-LICENSES, dst: /usr/share/doc/certrotor/THIRD-PARTY-LICENSES}
- {src: deploy/package/deb/copyright, dst: /usr/share/doc/certrotor/copyright, packager: deb}
- {src: LICENSE, dst: /usr/share/doc/certrotor/LICENSE, type: license, packager: rpm}
- {src: deploy/package/deb/lintian-overrides, dst: /usr/share/lintian/overrides/certrotor, packager: deb}
overrides:
  deb:
    depends: [systemd | systemd-sysusers]
    scripts:
      postinstall: deploy/package/deb/postinst
      preremove: deploy/package/deb/prerm
      postremove: deploy/package/deb/postrm
  rpm:
    depends: [systemd]
    scripts:
      postinstall: deploy/package/rpm/post
      preremove: deploy/package/rpm/preun
      postremove: deploy/package/rpm/postun
rpm:
  buildhost: localhost
