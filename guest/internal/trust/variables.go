package trust

// AddTo sets the variables that an environment lacks.
func AddTo(env map[string]string) {
	for name, value := range Env {
		if _, set := env[name]; !set {
			env[name] = value
		}
	}
}
