# The keys are the flags of "certrotor agent". After an edit: systemctl reload certrotor
# A variable in /etc/default/certrotor beats a key here.
bootstrap-kubeconfig: /etc/certrotor/bootstrap.kubeconfig
#node-name: node-1
#metrics-addr: 127.0.0.1:9810
#out-dir: /var/lib/certrotor/tls
