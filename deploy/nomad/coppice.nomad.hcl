# Coppice's control plane and its edges. docs/nomad.md says how to run it.

variable "programs" {
  description = "Where Coppice is installed on every host. Another directory is an upgrade."
  default     = "/usr/local/lib/coppice"
}

variable "data_dir" {
  description = "Holds a directory for each allocation, while that lasts."
  default     = "/var/lib/coppice-control"
}

variable "settings" {
  description = "Settings that are no secret, by names such as scheduler.node_timeout."
  type        = map(string)
  default     = {}
}

variable "vault" {
  description = "The vault plugin."
  default     = "hashicorp"

  validation {
    condition     = var.vault != "local"
    error_message = "The local vault would end with its allocation: use hashicorp or aws."
  }
}

variable "schedulers" {
  description = "How many hosts run a scheduler, with its credentials service and snapshotter."
  default     = 2
}

variable "edges" {
  description = "How many hosts run an edge."
  default     = 2
}

variable "api_address" {
  description = "The HOST:PORT of a load balancer before the schedulers, for their certificates."
  default     = ""
}

variable "edge_domain" {
  description = "What follows PORT-ID. in a port's host name. It and all names under it lead to the edges."
  type        = string
}

variable "ports" {
  description = "With 0, Nomad picks the port."
  type        = object({ api = number, fleet = number, edge = number })
  default     = { api = 7420, fleet = 7421, edge = 7423 }
}

variable "memory" {
  description = "Each service's limit, in MiB."
  type        = object({ credentials = number, snapshotter = number, scheduler = number, edge = number })
  default     = { credentials = 512, snapshotter = 1024, scheduler = 1024, edge = 1024 }
}

variable "metrics_network" {
  description = "The clients' host_network on which each service offers its metrics, to anybody, as coppice-metrics."
  default     = ""
}

locals {
  metrics  = var.metrics_network != ""
  settings = { for name, value in var.settings : "COPPICE__${upper(replace(name, ".", "__"))}" => value }
  host     = { COPPICE = "${var.programs}/coppice", COPPICE_DATA_DIR = "${var.data_dir}/$${NOMAD_ALLOC_ID}" }

  # Both groups' secrets/ has these. The platform key is the same everywhere, so that
  # one edge takes the tokens that another has signed.
  files = {
    "task"         = file("task")
    "ca.pem"       = "{{ with nomadVar `nomad/jobs/coppice` }}{{ .ca_cert }}{{ end }}"
    "platform.key" = "{{ with nomadVar `nomad/jobs/coppice` }}{{ .platform_key }}{{ end }}"
  }

  # A scheduler reaches its credentials service and snapshotter by Unix sockets, so they scale together.
  control = {
    count    = var.schedulers
    services = ["credentials", "snapshotter", "scheduler"]
    ports    = { api = var.ports.api, fleet = var.ports.fleet }
    flags    = ["--api-address=${var.api_address}"]
    env = {
      COPPICE__SCHEDULER__LISTEN             = "$${NOMAD_ADDR_api}"
      COPPICE__FLEET__LISTEN                 = "$${NOMAD_ADDR_fleet}"
      COPPICE__SCHEDULER__BOOTSTRAP_KEY_FILE = "$${NOMAD_SECRETS_DIR}/api.key"
      COPPICE__CREDENTIALS__VAULT__NAME      = var.vault
    }
    files = {
      "config.yaml" = "{{ with nomadVar `nomad/jobs/coppice/control/host` }}{{ .config }}{{ end }}"
      "api.key"     = "{{ with nomadVar `nomad/jobs/coppice/control` }}{{ .api_key }}{{ end }}"
      "ca.key"      = "{{ with nomadVar `nomad/jobs/coppice/control` }}{{ .ca_key }}{{ end }}"
    }
  }

  edge = {
    count    = var.edges
    services = ["edge"]
    ports    = { edge = var.ports.edge }
    flags    = []
    env = {
      COPPICE__EDGE__LISTEN      = "$${NOMAD_ADDR_edge}"
      COPPICE__EDGE__API_CA_FILE = "$${NOMAD_SECRETS_DIR}/ca.pem"
    }
    files = { "schedulers" = format(file("addresses.tpl"), "coppice-api") }
  }
}

job "coppice" {
  constraint {
    attribute = "${meta.coppice_control}"
    value     = "true"
  }

  update {
    max_parallel = 1
    auto_revert  = true
  }

  dynamic "group" {
    for_each = { control = local.control, edge = local.edge }
    labels   = [group.key]
    content {
      count = group.value.count
      # Callers drop an address before its service stops.
      shutdown_delay = "3s"

      constraint {
        distinct_hosts = true
      }

      restart {
        attempts = 60
        interval = "5m"
        delay    = "2s"
        mode     = "delay"
      }

      network {
        dynamic "port" {
          for_each = group.value.ports
          labels   = [port.key]
          content {
            static = port.value
          }
        }

        dynamic "port" {
          for_each = [for name in group.value.services : name if local.metrics]
          labels   = ["${port.value}_metrics"]
          content {
            host_network = var.metrics_network
          }
        }
      }

      dynamic "service" {
        for_each = group.value.ports
        content {
          name     = "coppice-${service.key}"
          provider = "nomad"
          port     = service.key

          check {
            type     = "tcp"
            interval = "5s"
            timeout  = "2s"
          }
        }
      }

      dynamic "service" {
        for_each = [for name in group.value.services : name if local.metrics]
        content {
          name     = "coppice-metrics"
          provider = "nomad"
          port     = "${service.value}_metrics"
          tags     = [service.value]
        }
      }

      task "host" {
        driver      = "raw_exec"
        leader      = true
        kill_signal = "SIGTERM"

        config {
          command = "bash"
          args    = concat(["secrets/task", group.key], group.value.flags)
        }

        env = merge(local.settings, local.host, group.value.env, {
          COPPICE__SCHEDULER__PLATFORM_KEY_FILE = "$${NOMAD_SECRETS_DIR}/platform.key"
          COPPICE__EDGE__DOMAIN                 = var.edge_domain
        })

        # A changed variable waits for `nomad job restart`, which takes one host at a time.
        dynamic "template" {
          for_each = merge(local.files, group.value.files)
          content {
            destination          = "secrets/${template.key}"
            data                 = template.value
            perms                = "600"
            change_mode          = "noop"
            error_on_missing_key = true

            wait {
              min = "100ms"
              max = "1s"
            }
          }
        }

        resources {
          memory = 256
        }
      }

      dynamic "task" {
        for_each = group.value.services
        labels   = [task.value]
        content {
          driver       = "raw_exec"
          kill_signal  = "SIGTERM"
          kill_timeout = "30s"

          config {
            command = "bash"
            args    = ["secrets/task", "run", task.value]
          }

          env = merge(local.host, { COPPICE__METRICS__LISTEN = local.metrics ? "$${NOMAD_ADDR_${task.value}_metrics}" : "" })

          template {
            destination = "secrets/task"
            data        = file("task")
          }

          resources {
            cpu    = 500
            memory = var.memory[task.value]
          }
        }
      }

      # "ready" fails until the services answer, and an update goes no further until then.
      dynamic "task" {
        for_each = {
          ready   = { hook = "poststart", args = concat(["check"], group.value.services) }
          release = { hook = "poststop", args = ["remove"] }
        }
        labels = [task.key]
        content {
          driver = "raw_exec"

          lifecycle {
            hook = task.value.hook
          }

          config {
            command = "bash"
            args    = concat(["secrets/task"], task.value.args)
          }

          env = local.host

          template {
            destination = "secrets/task"
            data        = file("task")
          }

          resources {
            memory = 128
          }
        }
      }
    }
  }
}
