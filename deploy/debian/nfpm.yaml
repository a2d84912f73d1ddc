name: certrotor
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The certrotor project
homepage: https://github.com/certrotor/certrotor
license: Apache-2.0
description: Keeps a host's certificates valid through the Kubernetes CSR API
depends: [systemd | systemd-sysusers]
contents:
- {src: "${STAGE}/certrotor", dst: /usr/bin/certrotor, expand: true}
- {src: deploy/systemd/certrotor.service, dst: /lib/systemd/system/certrotor.service}
- {src: deploy/systemd/certrotor.sysusers, dst: /usr/lib/sysusers.d/certrotor.conf}
- {src: deploy/systemd/certrotor.default, dst: /etc/default/certrotor, type: config|noreplace}
- {src: LICENSE, dst: /usr/share/doc/certrotor/copyright}
- {dst: /etc/certrotor, type: dir}
scripts:
  postinstall: deploy/debian/postinst
  preremove: deploy/debian/prerm
